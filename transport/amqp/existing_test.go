package amqp_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/amqp"
)

func TestQueuesThatOthersDeclared(t *testing.T) {
	v := newVhost(t)
	raw, c := rawChannel(t, v.URL()), connect(t, v.URL())
	for _, q := range []struct {
		name    string
		durable bool
		args    amqp.Table
	}{
		{"classic", true, nil},
		{"non-durable", false, nil},
		{"quorum", true, amqp.Table{"x-queue-type": "quorum"}},
		{"arguments", true, amqp.Table{"x-max-priority": int32(5), "x-message-ttl": int32(600000), "x-dead-letter-exchange": "theirs"}},
	} {
		declareRaw(t, raw, q.name, q.durable, q.args)
		same := messaging.Queue{Name: q.name, Transient: !q.durable}
		if q.name == "arguments" {
			same.Arguments = q.args
		}
		tp := c.tap(subConfig{Queue: q.name, Retry: soon, Topology: messaging.Topology{Queues: []messaging.Queue{same}}})
		publishRaw(t, raw, "", q.name, amqp091.Publishing{Body: []byte("job")})
		tp.next("job", messaging.Requeue)
		equal(t, "Attempt", tp.next("job", messaging.Drop).Attempt, 2)
		c.awaitDeadLetters(q.name, 1)
		declareRaw(t, raw, q.name, q.durable, q.args) // its owner still finds it as it was
	}
}

func TestMismatchNamesTheQueueAndTheArgument(t *testing.T) {
	v := newVhost(t)
	declareRaw(t, rawChannel(t, v.URL()), "theirs", true, amqp.Table{"x-message-ttl": int32(1000)})
	admin := connect(t, v.URL()).Admin()
	for setting, q := range map[string]messaging.Queue{
		"x-message-ttl": {Arguments: map[string]any{"x-message-ttl": 2000}},
		"x-queue-type":  {Arguments: map[string]any{"x-message-ttl": 1000, "x-queue-type": "quorum"}},
		"durable":       {Arguments: map[string]any{"x-message-ttl": 1000}, Transient: true},
	} {
		q.Name = "theirs"
		refusal(t, admin.Declare(t.Context(), messaging.Topology{Queues: []messaging.Queue{q}}), messaging.ErrInvalid, "theirs", setting)
	}
}

func TestUserWhoMayNotConfigure(t *testing.T) {
	v := newVhost(t)
	raw := rawChannel(t, v.URL())
	declareRaw(t, raw, "rejected", true, nil)
	declareRaw(t, raw, "echo", true, nil)
	declareRaw(t, raw, "jobs", true, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "rejected"})
	c := connect(t, restrictedURL(t, v, "", ".*", ".*"))

	tp := c.tap(subConfig{Queue: "jobs", Existing: true, Retry: soon})
	c.publish(message{Queue: "jobs", Body: []byte("job")})
	tp.next("job", messaging.Requeue)
	equal(t, "Attempt", tp.next("job", messaging.Drop).Attempt, 2)
	equal(t, "the rejected body", string(getRaw(t, v, "rejected").Body), "job")

	c.handle(subConfig{Queue: "echo", Existing: true, Concurrency: 4}, echo)
	var callers sync.WaitGroup
	for i := range 2 { // each has a channel of its own
		rpc, err := c.RPC(t.Context(), messaging.RPCConfig{})
		check(t, err)
		_, err = rpc.Call(t.Context(), message{Queue: "nowhere"})
		refusal(t, err, messaging.ErrNoRoute)
		_, err = rpc.Call(t.Context(), message{Exchange: "nowhere"})
		refusal(t, err, messaging.ErrNoRoute)
		_, err = rpc.Call(t.Context(), message{Queue: "echo", UserID: "guest"})
		refusal(t, err, messaging.ErrInvalid, "user_id")
		for j := range 20 {
			callers.Go(func() {
				body := fmt.Sprint(i, j)
				if reply, err := rpc.Call(t.Context(), message{Queue: "echo", Body: []byte(body)}); err != nil || string(reply.Body) != body {
					t.Errorf("the call %q got %q, %v", body, reply.Body, err)
				}
			})
		}
	}
	callers.Wait()

	consumer, err := c.Consumer(t.Context(), messaging.ConsumerConfig{})
	check(t, err)
	_, err = consumer.Subscribe(t.Context(), subConfig{Queue: "new"}, echo)
	refusal(t, err, messaging.ErrUnauthorized, "new")
	equal(t, "the queues", queueNames(t, v, ""), []string{"echo", "jobs", "rejected"})
}

func TestAnswersDirectReplyTo(t *testing.T) {
	v := newVhost(t)
	replied := make(chan error, 1)
	connect(t, v.URL()).handle(subConfig{Queue: "echo"}, func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		status, err := echo(ctx, d)
		replied <- err
		return status, nil
	})
	raw := rawChannel(t, v.URL())
	replies, err := raw.Consume("amq.rabbitmq.reply-to", "", true, false, false, false, nil)
	check(t, err)
	for _, id := range []string{"1", "2"} {
		publishRaw(t, raw, "", "echo", amqp091.Publishing{Body: []byte("hi"), CorrelationId: id, ReplyTo: "amq.rabbitmq.reply-to"})
		check(t, receive(t, replied))
		reply := receive(t, replies)
		equal(t, "the reply", reply.CorrelationId+string(reply.Body), id+"hi")
	}
}

func TestEveryExchangeType(t *testing.T) {
	c := connect(t, newVhost(t).URL())
	for _, tc := range []struct {
		kind      string
		binding   messaging.Binding
		hit, miss message
	}{
		{"direct", messaging.Binding{RoutingKey: "a/b"}, message{RoutingKey: "a/b"}, message{RoutingKey: "a.b"}},
		{"topic", messaging.Binding{RoutingKey: "a.*"}, message{RoutingKey: "a.b"}, message{RoutingKey: "a.b.c"}},
		{"fanout", messaging.Binding{}, message{RoutingKey: "any"}, message{Exchange: "amq.fanout"}},
		{
			"headers", messaging.Binding{Arguments: map[string]any{"x-match": "all", "size": 3, "kind": "box"}},
			message{Native: amqp.Table{"size": 3}, Headers: map[string]string{"kind": "box"}},
			message{Headers: map[string]string{"size": "3", "kind": "box"}},
		},
	} {
		inner := tc.kind + "-inner"
		tc.binding.Exchange, tc.binding.ToExchange = tc.kind, inner
		tp := c.tap(subConfig{Queue: tc.kind, Topology: messaging.Topology{
			Exchanges: []messaging.Exchange{{Name: tc.kind, Type: tc.kind}, {Name: inner, Type: "fanout", Internal: true}},
			Queues:    []messaging.Queue{{Name: tc.kind}},
			Bindings:  []messaging.Binding{tc.binding, {Exchange: inner, Queue: tc.kind}},
		}})
		tc.hit.Exchange, tc.hit.Body = tc.kind, []byte("hit")
		if tc.miss.Exchange == "" {
			tc.miss.Exchange = tc.kind
		}
		c.publish(tc.miss, tc.hit)
		d := tp.next("hit", messaging.Ack)
		equal(t, "the address", d.Exchange+" "+d.RoutingKey, tc.kind+" "+tc.hit.RoutingKey)
		refusal(t, c.pub.Publish(t.Context(), message{Exchange: inner}), messaging.ErrInvalid, "internal")
	}
}

func TestUnknownExchangeTypeSparesTheLink(t *testing.T) {
	c := connect(t, newVhost(t).URL())
	tp := c.tap(subConfig{Queue: "q"})
	c.publish(message{Queue: "q", Body: []byte("held")})
	held := receive(t, tp.deliveries)
	err := c.Admin().Declare(t.Context(), messaging.Topology{Exchanges: []messaging.Exchange{{Name: "x", Type: "x-absent-plugin"}}})
	refusal(t, err, messaging.ErrInvalid, "x-absent-plugin")
	check(t, held.Settle(messaging.Ack, nil)) // stale, had the link dropped
}

func TestExclusiveServerNamedAndPassive(t *testing.T) {
	v := newVhost(t)
	owner, other := connect(t, v.URL()), connect(t, v.URL())
	mine := messaging.Topology{Queues: []messaging.Queue{{Name: "mine", Exclusive: true}}}
	exclusive := owner.tap(subConfig{Queue: "mine", Topology: mine, Retry: soon})
	unnamed := owner.tap(subConfig{Retry: soon, Topology: messaging.Topology{
		Exchanges: []messaging.Exchange{{Name: "amq.fanout", Passive: true}},
		Queues:    []messaging.Queue{{}},
		Bindings:  []messaging.Binding{{Exchange: "amq.fanout"}},
	}})
	equal(t, "the broker named the queue", strings.HasPrefix(unnamed.Queue(), "amq.gen-"), true)
	other.publish(message{Queue: "mine", Body: []byte("a")}, message{Exchange: "amq.fanout", Body: []byte("a")})
	for _, tp := range []*tap{exclusive, unnamed} {
		tp.next("a", messaging.Requeue)
		tp.next("a", messaging.Ack)
	}

	declare := func(t messaging.Topology) error { return other.Admin().Declare(context.Background(), t) }
	refusal(t, declare(mine), messaging.ErrNameTaken, "mine")
	refusal(t, declare(messaging.Topology{Queues: []messaging.Queue{{Name: "absent", Passive: true}}}), messaging.ErrNotFound, "absent")
	refusal(t, declare(messaging.Topology{Exchanges: []messaging.Exchange{{Name: "absent", Passive: true}}}), messaging.ErrNotFound, "absent")

	check(t, owner.Close(t.Context()))
	eventually(t, "the queues left", nil, func() []string { return queueNames(t, v, "") })
}

func TestAcquire(t *testing.T) {
	v := newVhost(t)
	c := connect(t, v.URL())
	tp := c.tap(subConfig{Queue: "q"})
	ch, err := amqp.Acquire(t.Context(), c.Connection)
	check(t, err)
	closed := ch.NotifyClose(make(chan *amqp091.Error, 1))
	check(t, ch.Publish("", "q", false, false, amqp091.Publishing{Body: []byte("raw")}))
	held := receive(t, tp.deliveries)

	check(t, ch.Publish("", "q", false, true, amqp091.Publishing{})) // "immediate" closes the whole socket
	equal(t, "the close code", receive(t, closed).Code, amqp091.NotImplemented)
	check(t, held.Settle(messaging.Ack, nil))

	sockets := func() int {
		connections, err := v.Connections()
		check(t, err)
		return len(connections)
	}
	ch, err = amqp.Acquire(t.Context(), c.Connection)
	check(t, err)
	check(t, ch.Close())
	eventually(t, "the sockets after closing a raw channel", 2, sockets)

	ch, err = amqp.Acquire(t.Context(), c.Connection)
	check(t, err)
	closed = ch.NotifyClose(make(chan *amqp091.Error, 1))
	check(t, c.Close(t.Context()))
	_ = receive(t, closed)
	eventually(t, "the sockets after Close", 0, sockets)
	_, err = amqp.Acquire(t.Context(), c.Connection)
	equal(t, "Acquire after Close is ErrClosed", errors.Is(err, messaging.ErrClosed), true)
}

func TestStreamIsPublishedToButNotRead(t *testing.T) {
	v := newVhost(t)
	declareRaw(t, rawChannel(t, v.URL()), "log", true, amqp.Table{"x-queue-type": "stream"})
	c := connect(t, v.URL())
	tp := c.tap(subConfig{Queue: "q"})
	c.publish(message{Queue: "log"}, message{Queue: "q"})
	held := receive(t, tp.deliveries)

	consumer, err := c.Consumer(t.Context(), messaging.ConsumerConfig{})
	check(t, err)
	for _, existing := range []bool{false, true} {
		_, err = consumer.Subscribe(t.Context(), subConfig{Queue: "log", Existing: existing}, echo)
		refusal(t, err, messaging.ErrUnsupported, "log", "stream")
	}
	_, err = c.Admin().Get(t.Context(), "log")
	refusal(t, err, messaging.ErrUnsupported, "log", "stream")
	_, err = c.Admin().Purge(t.Context(), "log")
	refusal(t, err, messaging.ErrUnsupported, "log", "stream")
	check(t, held.Settle(messaging.Ack, nil)) // stale, had the link dropped
}

func TestOverflowThatOnlyAClassicQueueHas(t *testing.T) {
	c := connect(t, newVhost(t).URL())
	pub, err := c.Publisher(t.Context(), messaging.PublisherConfig{MaxAttempts: 1, Topology: messaging.Topology{
		Queues: []messaging.Queue{{Name: "q", MaxLength: 1, Arguments: map[string]any{"x-overflow": "reject-publish-dlx"}}},
	}})
	check(t, err)
	check(t, pub.Publish(t.Context(), message{Queue: "q", Body: []byte("first")}))
	err = pub.Publish(t.Context(), message{Queue: "q"})
	equal(t, "a full queue rejects", errors.Is(err, messaging.ErrUnconfirmed), true)
	c.tap(subConfig{Queue: "q"}).next("first", messaging.Ack)
}
