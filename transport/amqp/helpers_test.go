package amqp_test

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
)

const patience = 30 * time.Second

type (
	message   = messaging.Message
	subConfig = messaging.SubscriptionConfig
)

var soon = messaging.RetryPolicy{Delay: time.Millisecond}

// newVhost starts a parallel test.
func newVhost(t *testing.T) rabbittest.Vhost {
	t.Helper()
	t.Parallel()
	return rabbittest.Shared(t).Vhost(t)
}

// restrictedURL logs in to v as a new user, named after it, with these rights.
func restrictedURL(t *testing.T, v rabbittest.Vhost, configure, write, read string) string {
	t.Helper()
	check(t, v.Node.AddUser(v.Name, "secret"))
	check(t, v.Permit(v.Name, configure, write, read))
	return v.URLAs(v.Name, "secret")
}

// A client is a connection, with a publisher, that ends with its test.
type client struct {
	messaging.Connection
	t   testing.TB
	pub messaging.Publisher
}

func connect(t testing.TB, url string) *client {
	t.Helper()
	return connectWith(t, transport.Config{URL: url})
}

func connectWith(t testing.TB, cfg transport.Config) *client {
	t.Helper()
	if cfg.OnEvent == nil {
		cfg.OnEvent = func(e messaging.Event) {
			if e.Kind == messaging.EventWarning {
				t.Log(e.Err)
			}
		}
	}
	conn, err := cfg.Open(t.Context())
	check(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second) // some leave messages Pending
		defer cancel()
		_ = conn.Close(ctx)
	})
	pub, err := conn.Publisher(t.Context(), messaging.PublisherConfig{})
	check(t, err)
	return &client{conn, t, pub}
}

func (c *client) publish(msgs ...message) {
	c.t.Helper()
	check(c.t, c.pub.Publish(c.t.Context(), msgs...))
}

func (c *client) declare(queues ...string) {
	c.t.Helper()
	for _, name := range queues {
		check(c.t, c.Admin().Declare(c.t.Context(), messaging.Topology{Queues: []messaging.Queue{{Name: name}}}))
	}
}

func (c *client) handle(cfg subConfig, h messaging.Handler) messaging.Subscription {
	c.t.Helper()
	consumer, err := c.Consumer(c.t.Context(), messaging.ConsumerConfig{})
	check(c.t, err)
	sub, err := consumer.Subscribe(c.t.Context(), cfg, h)
	check(c.t, err)
	return sub
}

// A tap is a subscription whose deliveries the test settles.
type tap struct {
	messaging.Subscription
	t          testing.TB
	deliveries chan *messaging.Delivery
}

func (c *client) tap(cfg subConfig) *tap {
	c.t.Helper()
	tp := &tap{t: c.t, deliveries: make(chan *messaging.Delivery, 1024)}
	tp.Subscription = c.handle(cfg, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		tp.deliveries <- d
		return messaging.Pending, nil
	})
	return tp
}

// next settles the next delivery, which must have this body.
func (tp *tap) next(body string, status messaging.ConsumerStatus) *messaging.Delivery {
	tp.t.Helper()
	d := receive(tp.t, tp.deliveries)
	equal(tp.t, "the next body", string(d.Body), body)
	check(tp.t, d.Settle(status, nil))
	return d
}

func (c *client) awaitDeadLetters(queue string, n int) {
	c.t.Helper()
	eventually(c.t, "the count of dead letters", n, func() int {
		info, err := c.Admin().Inspect(c.t.Context(), queue)
		check(c.t, err)
		return info.DeadLetters
	})
}

func echo(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
	return messaging.Ack, d.Reply(ctx, message{Body: d.Body})
}

// rawChannel is a client other than Ferry, in confirm mode.
func rawChannel(t testing.TB, url string) *amqp091.Channel {
	t.Helper()
	conn, err := amqp091.Dial(url)
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	ch, err := conn.Channel()
	check(t, err)
	check(t, ch.Confirm(false))
	return ch
}

func declareRaw(t testing.TB, ch *amqp091.Channel, queue string, durable bool, args amqp091.Table) {
	t.Helper()
	_, err := ch.QueueDeclare(queue, durable, false, false, false, args)
	check(t, err)
}

// declareFull makes a queue that nacks every message.
func declareFull(t testing.TB, v rabbittest.Vhost, queue string) {
	t.Helper()
	declareRaw(t, rawChannel(t, v.URL()), queue, false, amqp091.Table{"x-max-length": int32(0), "x-overflow": "reject-publish"})
}

// declareSilent makes the queue "silent", bound to amq.direct, which answers
// nothing until it is resumed, like one whose node has fallen silent.
func declareSilent(t testing.TB, v rabbittest.Vhost, key string) (resume func()) {
	t.Helper()
	raw := rawChannel(t, v.URL())
	declareRaw(t, raw, "silent", true, nil)
	check(t, raw.QueueBind("silent", key, "amq.direct", false, nil))
	tell := func(verb string) {
		check(t, v.Node.Eval(nil, `{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(%s, queue, <<"silent">>)), sys:`+verb+`(amqqueue:get_pid(Q))`, v.Name))
	}
	tell("suspend")
	return func() { tell("resume") }
}

func publishRaw(t testing.TB, ch *amqp091.Channel, exchange, key string, p amqp091.Publishing) {
	t.Helper()
	confirm, err := ch.PublishWithDeferredConfirm(exchange, key, false, false, p)
	check(t, err)
	if !confirm.Wait() {
		t.Fatal("the broker did not confirm a raw publish")
	}
}

// getRaw takes a queue's next message, waiting for the queue too.
func getRaw(t testing.TB, v rabbittest.Vhost, queue string) (d amqp091.Delivery) {
	t.Helper()
	eventually(t, queue+" exists", true, func() bool { return slices.Contains(queueNames(t, v, queue), queue) })
	ch := rawChannel(t, v.URL())
	eventually(t, queue+" has a message", true, func() (ok bool) {
		var err error
		d, ok, err = ch.Get(queue, true)
		check(t, err)
		return ok
	})
	return d
}

// queueNames lists, sorted, the queues whose names end in suffix.
func queueNames(t testing.TB, v rabbittest.Vhost, suffix string) (names []string) {
	t.Helper()
	var all []string
	check(t, v.Node.Eval(&all, `[element(4, N) || N <- rabbit_amqqueue:list_names(), element(2, N) =:= %s]`, v.Name))
	for _, name := range all {
		if strings.HasSuffix(name, suffix) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func receive[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatalf("no %T came in %v", *new(T), patience)
		panic("unreachable")
	}
}

func eventually[T any](t testing.TB, what string, want T, get func() T) {
	t.Helper()
	for giveUp := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
		got := get()
		if reflect.DeepEqual(got, want) {
			return
		}
		if time.Now().After(giveUp) {
			t.Fatalf("%s: got %v for %v; want %v", what, got, patience, want)
		}
	}
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s:\n got %#v\nwant %#v", what, got, want)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// refusal wants an error of this kind, with these words, that leaves no doubt.
func refusal(t testing.TB, err, kind error, words ...string) {
	t.Helper()
	if !errors.Is(err, kind) || errors.Is(err, messaging.ErrUnconfirmed) {
		t.Fatalf("got the error %v; want %q", err, kind)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("the error %q does not mention %q", err, word)
		}
	}
}
