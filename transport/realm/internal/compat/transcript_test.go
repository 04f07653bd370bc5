package compat_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/ferrymq/ferry/messaging"
)

// recorded returns the frames of one connection of a transcript, in one
// direction, that hold text. An attachment goes with the frame before it.
func recorded(t *testing.T, transcript, conn, dir, text string) (frames []string) {
	t.Helper()
	elided := regexp.MustCompile(`<\d+ x>`)
	for line := range strings.Lines(string(must(os.ReadFile("../../testdata/transcripts/" + transcript + ".jsonl"))(t))) {
		var f struct {
			Conn, Dir, Frame string
			Binary           bool
		}
		check(t, json.Unmarshal([]byte(line), &f))
		switch {
		case f.Conn != conn || f.Dir != dir:
		case f.Binary:
			frames = append(frames, binaryMark+string(must(base64.StdEncoding.DecodeString(f.Frame))(t)))
		case strings.Contains(f.Frame, text):
			frames = append(frames, elided.ReplaceAllStringFunc(f.Frame, func(m string) string {
				return strings.Repeat("x", must(strconv.Atoi(m[1:len(m)-3]))(t))
			}))
		}
	}
	if len(frames) == 0 {
		t.Fatalf("%s has no %s frame of %s with %q", transcript, dir, conn, text)
	}
	return frames
}

func TestRecordedDeliveries(t *testing.T) {
	t.Parallel()
	xs := func(n int) string { return strings.Repeat("x", n) }
	for _, c := range []struct {
		transcript, conn, key string // the recorded key, which becomes the subscription's
		cfg                   config
		want                  []string
		from                  string // of the last
	}{
		{"subscribe-1-producer-event", "dashboard", "weather-station-temperature", config{From: "Weather-Station", Topic: "Temperature"}, []string{`{"c":21.5}`}, "Weather-Station"},
		{"subscribe-2-any-producer", "dashboard", "tyo-mq-all-temperature", config{Topic: "Temperature"}, []string{"1", "2"}, "south"},
		{"subscribe-2-any-producer", "dashboard", "tyo-mq-all-temperature", config{From: "south"}, []string{"2"}, "south"},
		{"subscribe-4-topic", "agent", "tyo-mq-all-org/acme/+/cmd", config{Topic: "org/acme/+/cmd"}, []string{`"org/acme/M1/cmd"`, `"org/acme//cmd"`}, "ctl"},
		{"subscribe-4-topic", "agent", "tyo-mq-all-org/acme/#", config{Topic: "org/acme/#"}, []string{`"org/acme/M1/cmd"`, `"org/acme"`, `"org/acme//cmd"`, `"org/acme/m1/x/cmd"`}, "ctl"},
		{"group", "b", "jobs-run", config{Topic: "run", Group: "g"}, []string{"2", "3", "4"}, "jobs"},
		{"chunked", "sink", "files-blob", config{Topic: "blob"}, []string{`"` + xs(300000) + `"`, `"` + xs(262116) + `😀end"`}, "files"},
		{"envelope-binary-ping", "sink", "src-e", config{Topic: "e"}, []string{`{"body":{"type":"Buffer","data":[0,1,254,255]}}`, `"addressed"`, "1"}, "src"},
		{"broadcast", "a", "none", config{Topic: "#"}, []string{`"to realm"`}, "Ops"},
	} {
		t.Run(c.transcript, func(t *testing.T) {
			t.Parallel()
			s := new(script).start(t)
			in := subscribe(t, open(t, s.url()).consumer(""), c.cfg)
			s.accept()
			f := s.acceptFeed()
			for _, frame := range recorded(t, c.transcript, c.conn, "s2c", "CONSUME") {
				f.send(strings.Replace(frame, `"CONSUME-`+c.key+`"`, `"`+f.event+`"`, 1))
			}
			last := in.expect(c.want...)
			if last.From != c.from || last.ContentType != "application/json" || last.Attempt != 1 {
				t.Errorf("got From %q, ContentType %q, Attempt %d", last.From, last.ContentType, last.Attempt)
			}
			f.send(fmt.Sprintf(`42[%q,{"event":%q,"from":%q,"message":"end"}]`, f.event, last.Topic, last.From))
			in.expect(`"end"`)
		})
	}
}

func TestRecordedRetries(t *testing.T) {
	t.Parallel()
	s := new(script).start(t)
	in := subscribe(t, open(t, s.url()).consumer(""), messaging.SubscriptionConfig{Topic: "new", Retry: messaging.RetryPolicy{MaxAttempts: 3}})
	s.accept()
	f := s.acceptFeed()
	frames := recorded(t, "retry-dead-letter", "worker", "s2c", "CONSUME-")
	play := func(i int) { f.send(strings.Replace(frames[i], "CONSUME-orders-new", f.event, 1)) }

	for attempt := 1; attempt <= 3; attempt++ {
		play(2*attempt - 1)
		play(2*attempt - 2)
		if attempt == 1 { // and its later copies reach no handler
			check(t, in.next("2").Settle(messaging.Drop, nil))
		}
		d := in.next("1")
		if d.Attempt != attempt || d.ID != "msg-myenlyp2-cf44d4a0cb56" {
			t.Fatalf("got attempt %d of %q, want %d", d.Attempt, d.ID, attempt)
		}
		check(t, d.Settle(messaging.Requeue, nil))
	}
	play(6) // the dead letter's replay
	in.expect("1")
	wantJSON(t, `["ACK",`+f.expect("ACK").arg+`]`, recorded(t, "retry-dead-letter", "worker", "c2s", `"ACK"`)[0][2:])
}

func TestRecordedLogins(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ transcript, conn, url, refusal string }{
		{"auth-token", "src", "realm://FAKE-producer-token@%s", ""},
		{"auth-token", "wrong", "realm://FAKE-wrong@%s", "Invalid authentication token"},
		{"auth-key", "good", "realm://%s/acme?role=consumer&key=FAKE-realm-key", ""},
		{"auth-key", "bad", "realm://%s/acme?role=consumer&key=FAKE-wrong", "pre-shared key"},
		{"auth-key", "producer", "realm://%s/acme?role=producer&key=FAKE-realm-key", "must be accepted"},
		{"auth-key", "open", "realm://%s/open", ""},
		{"auth-refused-role", "m", "realm://%s/acme?role=manager", "manual authorization"},
	} {
		t.Run(c.conn, func(t *testing.T) {
			t.Parallel()
			s := (&script{
				open:    recorded(t, c.transcript, c.conn, "s2c", "pingInterval")[0],
				answers: map[string][]string{"AUTHENTICATION": recorded(t, c.transcript, c.conn, "s2c", "AUTH_")},
			}).start(t)
			if _, err := tryOpen(t, fmt.Sprintf(c.url, s.addr)); c.refusal == "" {
				check(t, err)
			} else {
				wantError(t, err, messaging.ErrUnauthorized, c.refusal)
			}
			sent := receive(t, s.peers).expect("AUTHENTICATION")
			wantJSON(t, `["AUTHENTICATION",`+sent.arg+`]`, recorded(t, c.transcript, c.conn, "c2s", "AUTHENTICATION")[0][2:])
		})
	}
}

func TestRecordedRefusals(t *testing.T) {
	t.Parallel()
	refusing := func(event string, frames []string) *client {
		return open(t, (&script{answers: map[string][]string{event: frames}}).start(t).url())
	}
	c := refusing("CONSUMER", append(recorded(t, "duplicate-name", "dashboard#2", "s2c", "ERROR"), "41"))
	_, err := c.Consumer(t.Context(), messaging.ConsumerConfig{Name: "dashboard"})
	wantError(t, err, messaging.ErrNameTaken, "dashboard")
	check(t, c.Health())

	c = refusing("CONSUMER", append(recorded(t, "auth-refused-role", "anonymous", "s2c", "ERROR"), "41"))
	_, err = c.Consumer(t.Context(), messaging.ConsumerConfig{Name: "ANONYMOUS-1"})
	wantError(t, err, messaging.ErrUnauthorized, "Anonymous consumers")

	c = refusing("PRODUCER", recorded(t, "auth-refused-role", "p", "s2c", "send PRODUCER"))
	_, err = c.Publisher(t.Context(), messaging.PublisherConfig{Name: "p"})
	wantError(t, err, messaging.ErrUnauthorized, "send PRODUCER")

	c = refusing("SUBSCRIBE", recorded(t, "auth-refused-role", "c", "s2c", "send SUBSCRIBE"))
	_, err = c.consumer("").Subscribe(t.Context(), messaging.SubscriptionConfig{Topic: "e"}, ack)
	wantError(t, err, messaging.ErrUnauthorized, "send SUBSCRIBE")

	c = refusing("PRODUCE", recorded(t, "auth-refused-role", "p", "s2c", `send PRODUCE"`))
	wantError(t, c.publisher("").Publish(t.Context(), messaging.Message{Topic: "e"}), messaging.ErrUnauthorized, "send PRODUCE")
	unconfirmed := must(c.Publisher(t.Context(), messaging.PublisherConfig{NoConfirm: true}))(t)
	publish(t, unconfirmed, "e", "1")
	wantError(t, c.await(messaging.EventWarning).Err, messaging.ErrUnauthorized, "NoConfirm")
}

func TestRecordedPresence(t *testing.T) {
	t.Parallel()
	s := new(script).start(t)
	states := open(t, s.url()).watch("station")
	s.accept()
	watcher := s.accept()
	if receive(t, states) {
		t.Fatal("online before it registered")
	}
	for i, frame := range recorded(t, "presence", "dashboard", "s2c", "CONNECT-") {
		watcher.send(frame)
		if got := receive(t, states); got != (i%2 == 0) {
			t.Fatalf("got %v after %s", got, frame)
		}
	}
}

func TestDisplacedPublisherRegistersAgain(t *testing.T) {
	t.Parallel()
	s := new(script).start(t)
	open(t, s.url()).publisher("station")
	s.accept()
	holder := s.accept()
	holder.expect("PRODUCER")
	holder.send(recorded(t, "duplicate-name", "station", "s2c", "ERROR")...)
	wantJSON(t, holder.expect("PRODUCER").arg, `{"name":"station"}`)
}
