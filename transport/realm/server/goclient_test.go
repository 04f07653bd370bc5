package server

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/realm"
)

func (r *rig) goClient(path string) messaging.Connection {
	r.t.Helper()
	conn, err := transport.Config{URL: "realm://" + r.addr + path, OnEvent: func(messaging.Event) {}}.Open(r.t.Context())
	must(r.t, err)
	r.t.Cleanup(func() { must(r.t, conn.Close(context.Background())) })
	return conn
}

func (r *rig) goPublisher(cfg messaging.PublisherConfig) messaging.Publisher {
	r.t.Helper()
	p, err := r.goClient("").Publisher(r.t.Context(), cfg)
	must(r.t, err)
	return p
}

func (r *rig) goSubscriber(name string, cfg messaging.SubscriptionConfig, status messaging.ConsumerStatus) (messaging.Consumer, <-chan messaging.Delivery) {
	r.t.Helper()
	c, err := r.goClient("").Consumer(r.t.Context(), messaging.ConsumerConfig{Name: name})
	must(r.t, err)
	got := make(chan messaging.Delivery, 16)
	_, err = c.Subscribe(r.t.Context(), cfg, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		got <- messaging.Delivery{Message: d.Message, From: d.From}
		return status, nil
	})
	must(r.t, err)
	return c, got
}

func TestGoBodiesAsTyoMessages(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Limits: Limits{MaxJSONDepth: 2}})
	c, p := r.subscriber("c", ""), r.goPublisher(messaging.PublisherConfig{Name: "p", Mandatory: true})
	c.expect("CONNECT-c", `{"producer":"p"}`) // c names the producer, so it hears of it
	const attachment = `451-["CONSUME-p-e",{"event":"E","message":{"_placeholder":true,"num":0},"from":"p"}]`
	value := func(message string) string { return `42["CONSUME-p-e",{"event":"E",` + message + `"from":"p"}]` }
	for _, tc := range []struct{ contentType, body, want string }{
		{"", `{"a": [1]}`, value(`"message":{"a": [1]},`)},
		{"", `12`, value(`"message":12,`)},
		{"", "", value("")},
		{"", "plain \"text\"\n", value(`"message":"plain \"text\"\n",`)},
		{"application/json", `1}],["ERROR",{"x":1`, value(`"message":"1}],[\"ERROR\",{\"x\":1",`)},
		{"", `[[[1]]]`, value(`"message":"[[[1]]]",`)},
		{"text/plain", `12`, value(`"message":"12",`)},
		{"", "\"\xff\"", attachment},
		{"application/octet-stream", `12`, attachment},
	} {
		must(t, p.Publish(t.Context(), messaging.Message{Topic: "E", Body: []byte(tc.body), ContentType: tc.contentType}))
		if got := c.next(); got != tc.want {
			t.Errorf("%q arrives as %s, want %s", tc.body, got, tc.want)
		} else if got == attachment && c.next() != "b"+tc.body {
			t.Errorf("the attachment of %q is changed", tc.body)
		}
	}
}

func TestTyoMessagesAsGoBodies(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	_, got := r.goSubscriber("", messaging.SubscriptionConfig{Topic: "Orders/+", From: "p"}, messaging.Ack)
	p := r.dial()
	const placeholder = `{"_placeholder":true,"num":0}`
	for _, tc := range []struct{ fields, body, contentType string }{
		{`,"message":{"b":9007199254740993,"a":"x"},"to":"someone","guaranteed":true`, `{"b":9007199254740993,"a":"x"}`, jsonType},
		{`,"message":"text"`, `"text"`, jsonType},
		{``, ``, ""},
		{`,"message":` + placeholder, "\x00\xff", binaryType},
		{`,"message":{"file":` + placeholder + `}`, `{"file":"AP8="}`, jsonType},
		{`,"message":1,"method":"broadcast","broadcast":"realm"`, `1`, jsonType},
	} {
		if frame := `["PRODUCE",{"from":"p","event":"Orders/new"` + tc.fields + `}]`; strings.Contains(frame, placeholder) {
			p.write("451-" + frame)
			p.attach("\x00\xff")
		} else {
			p.write("42" + frame)
		}
		d := receive(t, got)
		if string(d.Body) != tc.body || d.ContentType != tc.contentType || d.Topic != "Orders/new" || d.From != "p" || d.ID == "" || len(d.Headers) > 0 {
			t.Errorf("%s arrives as %q in %+v", tc.fields, d.Body, d)
		}
	}
}

func TestNamesAndPresenceAreShared(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	conn, online := r.goClient(""), make(chan bool, 8)
	stop, err := conn.Watch(t.Context(), messaging.RoleConsumer, "c", func(is bool) { online <- is })
	must(t, err)
	defer stop()
	before := receive(t, online)
	c := r.subscriber("c", "")
	if before || !receive(t, online) {
		t.Error("a Go client does not see a tyo-mq consumer arrive")
	}
	if _, err := conn.Consumer(t.Context(), messaging.ConsumerConfig{Name: "c"}); !errors.Is(err, messaging.ErrNameTaken) {
		t.Errorf("taking a tyo-mq consumer's name: %v", err)
	}
	goProducer := r.goPublisher(messaging.PublisherConfig{Name: "p"})
	c.expect("CONNECT-c", `{"producer":"p"}`)
	must(t, goProducer.Close(t.Context()))
	c.expect("DISCONNECT-c", `{"producer":"p"}`)
	if c.leave(); receive(t, online) {
		t.Error("a Go client does not see a tyo-mq consumer leave")
	}

	p, rival := r.dial(), r.dial()
	p.emit("PRODUCER", `{"name":"station","id":"me"}`)
	p.sync()
	goConsumer, _ := r.goSubscriber("gopher", messaging.SubscriptionConfig{From: "station", Topic: "temp"}, messaging.Ack)
	p.expect("SUBSCRIBE-TO-me", `{"name":"gopher","events":["station-temp"],"online":true}`)
	rival.emit("CONSUMER", `{"name":"gopher"}`)
	rival.expect("ERROR", `{"code":-3}`)
	must(t, goConsumer.Close(t.Context()))
	p.expect("DISCONNECT-me", `{"consumer":"gopher"}`)
}

func TestProducerIsOnlineWhileAnyoneHoldsItsName(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, first, second := r.subscriber("c", ""), r.dial(), r.dial()
	for _, p := range []*wire{first, second} {
		p.emit("PRODUCER", `{"name":"p"}`)
		c.expect("CONNECT-c", `{"socket":%q}`, p.id)
	}
	second.leave()
	c.sync()
	first.leave()
	c.expect("DISCONNECT-c", `{"socket":%q}`, first.id)
}

func TestRepeatedProducerIsAnnouncedAgain(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	first, second := r.dial(), r.dial()
	first.emit("PRODUCER", `{"name":"p","id":"me"}`)
	first.sync()
	c := r.subscriber("c", "")
	first.expect("SUBSCRIBE-TO-me", `{"name":"c"}`)
	for _, p := range []*wire{first, second, first} {
		p.emit("PRODUCER", `{"name":"p","id":"me"}`)
		c.expect("CONNECT-c", `{"socket":%q}`, p.id)
	}
	for w, events := range map[*wire][]string{first: {"ERROR", "SUBSCRIBE-TO-me"}, second: {"SUBSCRIBE-TO-me", "ERROR"}} {
		for _, event := range events {
			if got := w.next(); !strings.HasPrefix(got, `42["`+event) {
				t.Fatalf("got %s, want %s", got, event)
			}
		}
		w.sync()
	}
}

func TestGoDeadLettersAreListedAndDiscarded(t *testing.T) {
	t.Parallel()
	r := start(t, withAdmin)
	r.goSubscriber("", messaging.SubscriptionConfig{Queue: "jobs"}, messaging.Drop)
	must(t, r.goPublisher(messaging.PublisherConfig{}).Publish(t.Context(), messaging.Message{Queue: "jobs", ID: "m1", Body: []byte{0, 0xff}}))
	r.awaitDeadLetters(1)
	id := idPrefix("jobs") + "m1"
	check(t, r.command(`{"command":"dlq_list"}`), `{"entries":[{"id":%q,"queue":"jobs","message":{"message":"AP8="},"expires_at":null}]}`, id)
	check(t, r.command(`{"command":"dlq_discard","msgId":%q}`, id), `{"discarded":1}`)
	r.awaitDeadLetters(0)
}

func TestRealmsWithoutAuthAreSeparateAndBounded(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Limits: Limits{MaxRealms: 2}})
	r.subscriber("c", "")
	p, err := r.goClient("/other").Publisher(t.Context(), messaging.PublisherConfig{Name: "p", Mandatory: true})
	must(t, err)
	if err := p.Publish(t.Context(), messaging.Message{Topic: "e"}); !errors.Is(err, messaging.ErrNoRoute) {
		t.Errorf("publishing in another realm: %v", err)
	}
	if _, err := r.openRealm("third"); err == nil || !strings.Contains(err.Error(), "max_realms") {
		t.Errorf("a third realm: %v", err)
	}
}

func TestExclusiveQueueDoesNotHideOtherDeadLetters(t *testing.T) {
	t.Parallel()
	r := start(t, withAdmin)
	own := messaging.Topology{Queues: []messaging.Queue{{Name: "own", Exclusive: true}}}
	r.goSubscriber("", messaging.SubscriptionConfig{Queue: "own", Topology: own}, messaging.Drop)
	r.goSubscriber("", messaging.SubscriptionConfig{Queue: "shared"}, messaging.Drop)
	must(t, r.goPublisher(messaging.PublisherConfig{}).Publish(t.Context(), messaging.Message{Queue: "own"}, messaging.Message{Queue: "shared"}))
	r.awaitDeadLetters(2)
	check(t, r.command(`{"command":"dlq_list"}`), `{"entries":[{"queue":"shared"}],"total":2}`)
}

func TestMessageWithABinaryIDCanBeAcknowledgedAndReplayed(t *testing.T) {
	t.Parallel()
	r := start(t, withAdmin)
	c := r.subscriber("c", acknowledged+`,"producer":"TYO-MQ-ALL","ack_timeout":"1ms","retry":{"max_attempts":1}`)
	must(t, r.goPublisher(messaging.PublisherConfig{}).Publish(t.Context(), messaging.Message{Topic: "e", ID: "\xff\x00%"}))
	id := c.expect("CONSUME-tyo-mq-all-e", `{}`)["msgId"].(string)
	r.awaitDeadLetters(1)
	c.subscribe("c", acknowledged+`,"producer":"TYO-MQ-ALL"`)
	c.sync()
	check(t, r.command(`{"command":"dlq_list"}`), `{"entries":[{"id":%s}]}`, encode(id))
	r.command(`{"command":"dlq_replay","msg_id":%s}`, encode(id))
	c.expect("CONSUME-tyo-mq-all-e", `{"msgId":%s}`, encode(id))
	c.ack(id)
	r.awaitEmpty()
}

func TestLateAnnouncementLeavesTheNameWithItsHolder(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, ghost := r.subscriber("c", ""), r.detachedClient()
	defer ghost.abort()
	ghost.announce(messaging.RoleConsumer, "c")() // as a link does that was replaced just after its claim
	r.dial().produce("", 1)
	c.consume(1)
}

func TestDeletingItsQueueEndsAnOfflineSubscription(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.subscriber("c", durable).leave()
	realm := r.findRealm(defaultRealm)
	must(t, r.goClient("").Admin().DeleteQueue(t.Context(), realm.broker.Queues()[0].Name))
	realm.registry.sweep(time.Now())
	if offline, feeds := r.restart().findRealm(defaultRealm).registry.count(); offline+feeds > 0 {
		t.Errorf("%d consumers and %d subscriptions are left", offline, feeds)
	}
}
