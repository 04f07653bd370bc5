package compat_test

import (
	"context"
	"math/rand/v2"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/server"
)

// These tests run against the Socket.IO side of the realm server.

type config = messaging.SubscriptionConfig

func liveURL(t *testing.T) string {
	t.Parallel()
	return "realm://" + serve(t, server.Auth{})
}

func TestLiveSubscribeForms(t *testing.T) {
	c := open(t, liveURL(t))
	co := c.consumer("dashboard")
	one := subscribe(t, co, config{From: "a-b", Topic: "c"})
	anyProducer := subscribe(t, co, config{Topic: "c"})
	allEvents := subscribe(t, co, config{From: "a"})
	pattern := subscribe(t, co, config{Topic: "İΣ/+/#"})

	a, ab := c.publisher("a"), c.publisher("a-b")
	publish(t, a, "b-c", "1")
	publish(t, c.publisher("A-B"), "c", "2")
	publish(t, ab, "C", "3")
	publish(t, ab, "c", "4")
	publish(t, c.publisher(""), "İσ/x", "5")
	publish(t, a, "İΣ/x/y", "6")
	one.expect("4")
	anyProducer.expect("2", "4")
	allEvents.expect("1", "6")
	if d := pattern.expect("6"); d.Topic != "İΣ/x/y" || d.From != "a" {
		t.Fatalf("got %q from %q", d.Topic, d.From)
	}
}

func TestLiveMessagesArriveAsPublished(t *testing.T) {
	c := open(t, liveURL(t))
	in, p := subscribe(t, c.consumer(""), config{Topic: "t"}), c.publisher("")
	noise := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, body := range []string{
		"", "null", "0", "false", `""`, `{"b":1,"a":[1.5]}`, "{\"b\": 1.0, \"1\": \"\\u003c\"}\n", `{"id":9007199254740993}`, `"\ud83d"`,
		`{"type":"Buffer","data":[1]}`, `{"_placeholder":true,"num":0}`, "text\n", "\x00\xff", strings.Repeat("[", 5000) + strings.Repeat("]", 5000),
		string(noise), `"` + strings.Repeat("😀", 200_000) + `"`, `"x` + strings.Repeat("😀", 200_000) + `"`,
	} {
		m := messaging.Message{
			Topic: "t", Body: []byte(body), Headers: map[string]string{"h": "\xff", "1": ""}, ID: "id" + strconv.Itoa(len(body)), Key: "k", TTL: time.Hour,
			ContentType: "a/b", CorrelationID: "c", ReplyTo: "r", ContentEncoding: "e", Type: "y", AppID: "a", UserID: "u",
			Timestamp: time.Unix(1e9, 0), Priority: 3, Transient: true,
		}
		check(t, p.Publish(t.Context(), m))
		got := in.expect(body).Message
		if !got.Timestamp.Equal(m.Timestamp) {
			t.Fatalf("got Timestamp %v", got.Timestamp)
		}
		got.Body, got.Timestamp = m.Body, m.Timestamp
		if !reflect.DeepEqual(got, m) {
			t.Fatalf("got %+.80v\nwant %+.80v", got, m)
		}
	}
}

func TestLiveDurableReplayAndUnsubscribe(t *testing.T) {
	c := open(t, liveURL(t))
	co, p := c.consumer("worker"), c.publisher("")
	for _, pattern := range []string{"a/b", "a/+", "#"} {
		cfg := config{Topic: pattern, Durable: true}
		in := subscribe(t, co, cfg)
		publish(t, p, "a/b", "1", "2")
		in.expect("1")
		in.next("2")
		in.abandon()
		check(t, p.Publish(t.Context(), messaging.Message{Topic: "a/b", TTL: time.Nanosecond}))
		publish(t, p, "a/b", "3")

		in = subscribe(t, co, cfg)
		in.expect("2", "3")
		check(t, in.Close(t.Context()))
		publish(t, p, "a/b", "deleted")
		check(t, in.Unsubscribe(t.Context()))
		publish(t, p, "a/b", "not collected")

		in = subscribe(t, co, cfg)
		publish(t, p, "a/b", "4")
		in.expect("4")
	}
}

func TestLiveRetry(t *testing.T) {
	c := open(t, liveURL(t))
	attempts := make(chan string, 10)
	cfg := config{Topic: "t", AckTimeout: 2 * time.Second, Retry: messaging.RetryPolicy{MaxAttempts: 3, Delay: time.Millisecond, Backoff: 1}}
	must(c.consumer("").Subscribe(t.Context(), cfg, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		attempts <- string(d.Body) + strconv.Itoa(d.Attempt)
		if string(d.Body) == "drop" {
			return messaging.Drop, nil
		}
		return messaging.Requeue, nil
	}))(t)
	publish(t, c.publisher(""), "t", "drop", "fail")
	for _, want := range []string{"drop1", "fail1", "fail2", "fail3"} {
		if got := receive(t, attempts); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
	}
	for range 2 {
		c.await(messaging.EventDeadLettered)
	}
}

func TestLiveGroup(t *testing.T) {
	url := liveURL(t)
	c := open(t, url)
	cfg, p := config{Topic: "t", Group: "g", Prefetch: 1}, c.publisher("")
	a, b := subscribe(t, c.consumer(""), cfg), subscribe(t, open(t, url).consumer(""), cfg)
	otherSelector := subscribe(t, c.consumer(""), config{Topic: "+", Group: "g"})
	publish(t, p, "t", "1", "2")
	otherSelector.expect("1", "2")
	kept, left := receive(t, a.deliveries), receive(t, b.deliveries)
	if string(kept.Body) == string(left.Body) {
		t.Fatalf("both members got %s", kept.Body)
	}
	check(t, kept.Settle(messaging.Ack, nil))
	check(t, a.Close(t.Context()))
	b.abandon()

	inherited := make(chan string, 2)
	for range 2 {
		must(open(t, url).consumer("").Subscribe(t.Context(), cfg, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			inherited <- string(d.Body)
			return messaging.Ack, nil
		}))(t)
	}
	if got := receive(t, inherited); got != string(left.Body) {
		t.Fatalf("the new members got %s, want %s", got, left.Body)
	}
}

func TestLiveNames(t *testing.T) {
	url := liveURL(t)
	first, other := open(t, url).consumer("n"), open(t, url)
	_, err := other.Consumer(t.Context(), messaging.ConsumerConfig{Name: "n"})
	wantError(t, err, messaging.ErrNameTaken, `"n"`)
	check(t, first.Close(t.Context()))
	other.consumer("n")
}

func TestLivePresence(t *testing.T) {
	url := liveURL(t)
	first := open(t, url).publisher("station")
	states := open(t, url).watch("station")
	want := func(online bool) {
		t.Helper()
		if receive(t, states) != online {
			t.Fatalf("want online = %v", online)
		}
	}
	want(true)
	check(t, open(t, url).publisher("station").Close(t.Context()))
	select {
	case <-states:
		t.Fatal("offline while a publisher holds the name")
	case <-time.After(5 * time.Second):
	}
	check(t, first.Close(t.Context()))
	want(false)
	open(t, url).publisher("station")
	want(true)
}

func TestLiveReconnect(t *testing.T) {
	for name, fail := range map[string]func(*faultnet.Proxy){
		"cut":                        (*faultnet.Proxy).Cut,
		"the server does not notice": func(p *faultnet.Proxy) { p.HalfOpen(faultnet.Server) },
	} {
		t.Run(name, func(t *testing.T) {
			url := liveURL(t)
			proxy := faultnet.Start(t, strings.TrimPrefix(url, "realm://"))
			co, p := open(t, "realm://"+proxy.Addr()).consumer("worker"), open(t, url).publisher("")
			inboxes := []*inbox{subscribe(t, co, config{Topic: "t"}), subscribe(t, co, config{Topic: "t", Group: "g"})}
			publish(t, p, "t", "held")
			for _, in := range inboxes {
				in.next("held")
			}
			fail(proxy)
			publish(t, p, "t", "during")
			for _, in := range inboxes {
				in.expect("held", "during")
			}
			_, err := open(t, url).Consumer(t.Context(), messaging.ConsumerConfig{Name: "worker"})
			wantError(t, err, messaging.ErrNameTaken, "worker")
		})
	}
}

func TestLiveAuthentication(t *testing.T) {
	t.Parallel()
	addr := serve(t, server.Auth{Enabled: true, Tokens: []server.Token{
		{Token: "FAKE-producer-token", Realm: "acme", Role: "producer"},
		{Token: "FAKE-consumer-token", Realm: "acme", Role: "consumer"},
		{Token: "FAKE-stranger-token", Realm: "other", Role: "both"},
	}})
	for _, url := range []string{"realm://" + addr, "realm://FAKE-wrong@" + addr, "realm://FAKE-stranger-token@" + addr + "/acme"} {
		_, err := tryOpen(t, url)
		wantError(t, err, messaging.ErrUnauthorized, "")
	}
	producer, consumer := open(t, "realm://FAKE-producer-token@"+addr+"/acme"), open(t, "realm://FAKE-consumer-token@"+addr)
	in := subscribe(t, consumer.consumer(""), config{Topic: "t"})
	publish(t, open(t, "realm://FAKE-stranger-token@"+addr).publisher(""), "t", "another realm's")
	wantError(t, consumer.publisher("").Publish(t.Context(), messaging.Message{Topic: "t"}), messaging.ErrUnauthorized, "PRODUCE")
	publish(t, producer.publisher(""), "t", "1")
	in.expect("1")
	_, err := producer.consumer("").Subscribe(t.Context(), config{Topic: "t"}, ack)
	wantError(t, err, messaging.ErrUnauthorized, "CONSUMER")
}
