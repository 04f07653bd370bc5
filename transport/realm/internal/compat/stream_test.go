package compat_test

import (
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// scripted subscribes to topic "t" on a script.
func scripted(t *testing.T, s *script, cfg messaging.SubscriptionConfig) (*client, *inbox, *feed) {
	c := open(t, s.start(t).url())
	cfg.Topic = "t"
	in := subscribe(t, c.consumer(""), cfg)
	s.accept()
	return c, in, s.acceptFeed()
}

func TestSubscribeCarriesTheRetryPolicy(t *testing.T) {
	t.Parallel()
	_, in, f := scripted(t, new(script), messaging.SubscriptionConfig{
		Group: "g", AckTimeout: 90 * time.Minute, Retry: messaging.RetryPolicy{MaxAttempts: 4, Delay: 1500 * time.Microsecond},
	})
	wantJSON(t, f.subscribe.arg, fmt.Sprintf(`{"event":"t","producer":"ferry-$any","mode":"topic","group":%q,"consumer":%q,"consumer_id":%[2]q,
		"durable":true,"ack":true,"ack_timeout":"5400000ms","retry":{"max_attempts":4,"delay":"2ms","backoff":"exponential"}}`, in.Queue(), in.Queue()+"#1"))
}

func TestCopiesReachNoHandler(t *testing.T) {
	t.Parallel()
	c, in, f := scripted(t, new(script), messaging.SubscriptionConfig{Prefetch: 1})
	f.send(delivery("running", 1), delivery("waiting", 1))
	running := in.next(`"running"`)
	f.send(delivery("running", 2), delivery("waiting", 2))
	if err := c.await(messaging.EventWarning).Err; !strings.Contains(err.Error(), "AckTimeout") {
		t.Fatal(err)
	}
	check(t, running.Settle(messaging.Ack, nil))
	if d := in.expect(`"waiting"`); d.Attempt != 2 {
		t.Fatalf("got attempt %d, want the server's latest", d.Attempt)
	}
	f.expectAcks("running", "waiting")

	f.send(`42["ACK_FAIL",{"ok":false,"code":404,"message":"Pending ACK not found"}]`, delivery("running", 3), delivery("end", 1))
	in.expect(`"end"`)
	f.expectAcks("running", "end")
}

func TestUnselectedMessagesAreAcknowledged(t *testing.T) {
	t.Parallel()
	_, in, f := scripted(t, new(script), messaging.SubscriptionConfig{From: "p"})
	f.send(strings.Replace(delivery("case", 1), `"event":"t"`, `"event":"T"`, 1),
		strings.Replace(delivery("other", 1), `"from":"p"`, `"from":"P"`, 1), delivery("end", 1))
	in.expect(`"end"`)
	f.expectAcks("case", "other", "end")
}

func TestBacklogComesBeforeLiveMessages(t *testing.T) {
	t.Parallel()
	_, in, _ := scripted(t, &script{answers: map[string][]string{
		"CONSUMER":  {delivery("3", 1)},
		"SUBSCRIBE": {delivery("1", 1), delivery("2", 1), delivery("3", 1), delivery("4", 1)},
	}}, messaging.SubscriptionConfig{})
	in.expect(`"1"`, `"2"`, `"3"`, `"4"`)
}

func TestReconnectRemembersOutcomes(t *testing.T) {
	t.Parallel()
	s := new(script)
	_, in, f := scripted(t, s, messaging.SubscriptionConfig{})
	f.send(delivery("acked", 1), delivery("dropped", 1), delivery("held", 1))
	in.expect(`"acked"`)
	check(t, in.next(`"dropped"`).Settle(messaging.Drop, nil))
	in.next(`"held"`)
	_ = f.ws.CloseNow()

	s.accept()
	again := s.acceptFeed()
	wantJSON(t, again.subscribe.arg, f.subscribe.arg)
	again.send(delivery("acked", 1), delivery("dropped", 1), delivery("held", 1))
	if !in.expect(`"held"`).Redelivered {
		t.Error("not marked Redelivered")
	}
	again.expectAcks("acked", "held")
}

func TestCloseEmptiesATemporaryQueue(t *testing.T) {
	t.Parallel()
	s := new(script)
	_, in, f := scripted(t, s, messaging.SubscriptionConfig{})
	check(t, in.Close(t.Context()))
	removal := s.acceptFeed()
	if r := removal.subscribe; removal.event != f.event || r.field("consumer_id") != in.Queue() || r.field("durable") != false || r.field("event") == "t" {
		t.Fatalf("%s does not replace %s with one that collects nothing", r.arg, f.subscribe.arg)
	}
	wantJSON(t, removal.expect("UNSUBSCRIBE").arg, `"ferry-$any-t"`)
}

func TestFloodWaitsAtTheServer(t *testing.T) {
	t.Parallel()
	const count, size = 400, 200 << 10
	s := (&script{open: `0{"pingInterval":50,"pingTimeout":600000}`}).start(t)
	in := subscribe(t, open(t, s.url()).consumer(""), messaging.SubscriptionConfig{Topic: "t", Prefetch: 1})
	s.accept()
	f := s.acceptFeed()
	var written atomic.Int64
	padding := strings.Repeat("x", size)
	flood := async(func() error {
		for i := range count {
			f.send(fmt.Sprintf(`42[%q,{"event":"t","message":"%s","msgId":"%d"}]`, f.event, padding, i))
			written.Add(1)
		}
		return nil
	})
	for range 10 { // it pongs unasked only while it is not reading
		receive(t, f.pongs)
	}
	if written.Load() == count {
		t.Fatalf("the client took all %d MiB with its handler stuck", count*size>>20)
	}
	for i := range count {
		if d := in.expect(`"` + padding + `"`); d.ID != strconv.Itoa(i) {
			t.Fatalf("got message %s, want %d", d.ID, i)
		}
	}
	check(t, receive(t, flood))
}

func TestOddMessagesReachTheHandler(t *testing.T) {
	t.Parallel()
	c, in, f := scripted(t, new(script), messaging.SubscriptionConfig{})
	send := func(fields string) { f.send(`42["` + f.event + `",{"event":"t"` + fields + `}]`) }

	f.send(`42["CONSUME_CHUNK",{"index":3}]`, `42[not JSON`)
	c.await(messaging.EventWarning)
	c.await(messaging.EventWarning)

	send(`,"message":1,"to":{"ferry":"damaged","body":"text"},"enc":"k","content_type":"text/x"`)
	if d := in.expect("1"); d.Headers["tyo-to"] != `{"ferry":"damaged","body":"text"}` || d.Headers["tyo-enc"] != `"k"` || d.ContentType != "text/x" {
		t.Errorf("got %+v", d.Message)
	}
	send(`,"from":"ANONYMOUS"`)
	if d := in.expect(""); d.From != "" {
		t.Errorf("got From %q", d.From)
	}
	f.send(`451-["`+f.event+`",{"event":"t","message":{"_placeholder":true,"num":0}}]`, binaryMark+"\x00\xff")
	send(`,"message":{"type":"Buffer","data":[0,255]}`)
	in.expect("\x00\xff", "\x00\xff")
	for _, notBinary := range []string{`{"type":"Buffer","data":[256]}`, `{"type":"Buffer","data":[1],"more":1}`, `{"_placeholder":true,"num":0}`} {
		send(`,"message":` + notBinary)
		in.expect(notBinary)
	}
}
