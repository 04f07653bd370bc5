package server

import (
	"encoding/json"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// scrambled returns seeds, then n repeatable splices of them.
func scrambled(n int, seeds ...string) []string {
	random, all := rand.New(rand.NewPCG(1, 2)), slices.Clone(seeds)
	for range n {
		a, b := seeds[random.IntN(len(seeds))], seeds[random.IntN(len(seeds))]
		at, from := random.IntN(len(a)+1), random.IntN(len(b)+1)
		all = append(all, a[:at]+b[from:min(len(b), from+random.IntN(8))]+a[min(len(a), at+random.IntN(4)):])
	}
	return all
}

// detachedClient is a client with no transport: the test feeds and drains it.
func (r *rig) detachedClient() *client {
	c := newClient(r.newPeer(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)), nil)
	c.start()
	c.handleFrame([]byte("40"), false)
	return c
}

// checkFrames fails on a frame that a client could not decode.
func checkFrames(t *testing.T, b *batch) {
	missing := 0
	for frame, binary := range b.frames() {
		if binary {
			missing--
			continue
		}
		p, err := sio.Parse(frame)
		if missing != 0 || !utf8.Valid(frame) || frame[0] == sio.Message && (err != nil || len(p.Data) > 0 && !json.Valid(p.Data)) {
			t.Fatalf("the server sent %q, with %d attachments missing", frame, missing)
		}
		missing = p.Attachments
	}
	if missing != 0 {
		t.Fatalf("%d attachments are missing", missing)
	}
}

// FuzzFrames sends a polling payload to a subscriber of everything.
func FuzzFrames(f *testing.F) {
	for _, seed := range scrambled(600,
		`42["PRODUCE",{"event":"a/b","from":"p","message":{"k":[1,"\u00e9"]},"to":"x","ttl":"1s","guaranteed":true}]`,
		`42["PRODUCE","{\"event\":\"e\",\"method\":\"broadcast\",\"broadcast\":\"realm\"}"]`,
		`452-["PRODUCE",{"event":"e","message":[{"_placeholder":true,"num":1},{"_placeholder":true,"num":0}]}]`+"\x1ebAAH+\x1eb",
		`42["PRODUCE_CHUNK",{"transferId":"t","index":0,"total":1,"data":"{\"event\":\"\ud83d\ude00\"}"}]`,
		`42["SUBSCRIBE",{"event":"a/+","mode":"topic","group":"g","ack":true,"retry":{"delay":1}}]`+"\x1e"+`42["UNSUBSCRIBE","anonymous-a/+"]`,
		`421["ACK",{"msgId":"msg-0123456789abcdef-x"}]`+"\x1e3\x1e"+`422["PING",{"a":1}]`, `42["PRODUCER",{"name":"p","default_ttl":3}]`, "40/x,\x1e41",
		`421["AUTHORIZATION_NEXT",{"body":{"a":[1e9,"b"]},"proof":{"timestamp":1,"nonce":"n","signature":"s"}}]`,
	) {
		f.Add([]byte(seed))
	}
	r := start(f, Config{InMemory: true})
	f.Fuzz(func(t *testing.T, payload []byte) {
		c := r.detachedClient()
		defer c.abort()
		c.handleFrame([]byte(`42["SUBSCRIBE",{"event":"#","mode":"topic"}]`), false)
		c.handlePayload(payload)
		for b := c.collect(); b != nil; b = c.collect() {
			checkFrames(t, b)
		}
	})
}

// FuzzEnvelope renders any body under any reserved headers.
func FuzzEnvelope(f *testing.F) {
	for _, seed := range scrambled(300, `{"a":"AP8=","b":"x\"AAAA"}|5|"to"`, `["",""]|1,4|{"a":`, "\xff\"||", `{"AAAA":1}|1|1]`) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		parts := append(strings.Split(input, "|"), "", "")
		m := driver.Outbound{Message: messaging.Message{Topic: parts[2] + "e", Body: []byte(parts[0]), Headers: map[string]string{binaryHeader: parts[1], toHeader: parts[2]}}}
		b := new(batch)
		b.addMessage("CONSUME-e", &message{Record: newRecord(&m, parts[1], markHeaders)}, tracking{parts[0], 1}, false, 10)
		checkFrames(t, b)
	})
}

func matches(pattern, topic []string) bool {
	switch {
	case len(pattern) == 1 && pattern[0] == "#":
		return true
	case len(pattern) == 0 || len(topic) == 0:
		return len(pattern) == len(topic)
	}
	return (pattern[0] == "+" || pattern[0] == topic[0]) && matches(pattern[1:], topic[1:])
}

// FuzzPatterns checks the router against the rule, written plainly.
func FuzzPatterns(f *testing.F) {
	for _, seed := range scrambled(1000, "a/+/c A//c", "a/# a", "# a/b", "a/#/b a/#/b", "q+ q+", "+/+ /", "İΣ/+ i̇ς/$") {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		pattern, topic, _ := strings.Cut(strings.ToValidUTF8(input, ""), " ")
		if pattern == "" || topic == "" || len(input) > messaging.MaxNameSize {
			return
		}
		var x router
		feed := newFeed(subscription{Producer: "ignored", Event: pattern, Topic: true})
		feed.stored, feed.durable = true, true
		x.bind(feed)
		copies, want := 0, 0
		x.route(record.New(&driver.Outbound{Message: messaging.Message{Topic: topic}}, "p"), func(string) { copies++ })
		if matches(strings.Split(sio.Lower(pattern), "/"), strings.Split(sio.Lower(topic), "/")) {
			want = 1
		}
		if x.unbind(feed); copies != want || len(x.match("p", topic)) > 0 {
			t.Errorf("%q gets %d copies of %q, want %d, and none once unbound", pattern, copies, topic, want)
		}
	})
}
