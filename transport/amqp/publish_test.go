package amqp_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/amqp"
)

// checkBadMessages runs on a node whose max_message_size is 64 KiB.
func checkBadMessages(t *testing.T, v rabbittest.Vhost) {
	c := connect(t, restrictedURL(t, v, ".*", `^(amq\.default|amq\.topic|absent|q)$`, ".*"))
	c.declare("q")
	check(t, v.Node.Eval(nil, `rabbit_auth_backend_internal:set_topic_permissions(%s, %s, <<"amq.topic">>, <<"^open">>, <<".*">>, <<"test">>)`, v.Name, v.Name))
	pub, err := c.Publisher(t.Context(), messaging.PublisherConfig{MaxAttempts: 1})
	check(t, err)
	bad := []struct {
		message
		kind error
	}{
		{message{Exchange: "absent"}, messaging.ErrNoRoute},
		{message{Queue: "absent"}, messaging.ErrNoRoute},
		{message{Exchange: "amq.fanout"}, messaging.ErrUnauthorized},
		{message{Exchange: "amq.topic", RoutingKey: "closed"}, messaging.ErrUnauthorized},
		{message{Queue: "q", UserID: "guest"}, messaging.ErrInvalid},
		{message{Queue: "q", Body: make([]byte, 65<<10)}, messaging.ErrInvalid},
	}
	good := message{Queue: "q", Body: make([]byte, 8<<10)}
	const rounds = 5
	var publishers sync.WaitGroup
	for _, b := range bad {
		publishers.Go(func() {
			for range rounds {
				err := pub.Publish(t.Context(), good, message{Exchange: "amq.topic", RoutingKey: "open"}, b.message, good)
				batch, ok := errors.AsType[*messaging.BatchError](err)
				if !ok || len(batch.Unwrap()) != 1 || !errors.Is(batch.Errs[2], b.kind) || errors.Is(err, messaging.ErrUnconfirmed) {
					t.Errorf("got %v; want only the third to fail, with %q", err, b.kind)
				}
			}
		})
	}
	publishers.Wait()
	info, err := c.Admin().Inspect(t.Context(), "q")
	check(t, err)
	equal(t, "the good messages stored, each once", info.Messages, 2*rounds*len(bad))
}

func TestReturnIsMatchedAmongMessagesWithOneID(t *testing.T) {
	c := connect(t, newVhost(t).URL())
	pub, err := c.Publisher(t.Context(), messaging.PublisherConfig{Mandatory: true, Topology: messaging.Topology{
		Queues:   []messaging.Queue{{Name: "q"}},
		Bindings: []messaging.Binding{{Exchange: "amq.headers", Queue: "q", Arguments: map[string]any{"routed": true}}},
	}})
	check(t, err)
	msgs := make([]message, 30)
	for i := range msgs {
		msgs[i] = message{Exchange: "amq.headers", ID: "same", Native: amqp.Table{"routed": i%3 != 1}}
	}
	batch, _ := errors.AsType[*messaging.BatchError](pub.Publish(t.Context(), msgs...))
	if batch == nil {
		t.Fatal("no BatchError")
	}
	for i, err := range batch.Errs {
		if i%3 == 1 {
			refusal(t, err, messaging.ErrNoRoute)
		} else {
			check(t, err)
		}
	}
}

func TestNackAmongSlowerAcksIsReported(t *testing.T) {
	v := newVhost(t)
	declareFull(t, v, "full")
	c := connect(t, v.URL())
	c.declare("q")
	pub, err := c.Publisher(t.Context(), messaging.PublisherConfig{MaxAttempts: 1})
	check(t, err)
	batch, _ := errors.AsType[*messaging.BatchError](pub.Publish(t.Context(), slices.Repeat([]message{{Queue: "q"}, {Queue: "full"}}, 100)...))
	if batch == nil {
		t.Fatal("no BatchError")
	}
	for i, err := range batch.Errs {
		equal(t, fmt.Sprint("message ", i, " is unconfirmed"), errors.Is(err, messaging.ErrUnconfirmed), i%2 == 1)
	}
}

// awaitNewChannels repeats publish until, after the first time, two more
// channels in confirm mode have appeared.
func awaitNewChannels(t *testing.T, v rabbittest.Vhost, publish func()) {
	t.Helper()
	seen := map[string]bool{}
	count := func() int {
		publish()
		var pids []string
		check(t, v.Node.Eval(&pids, `[list_to_binary(pid_to_list(Pid)) || Pid <- rabbit_channel:list(),
			[{vhost, Vhost}, {confirm, true}] <- [catch rabbit_channel:info(Pid, [vhost, confirm])], Vhost =:= %s]`, v.Name))
		for _, pid := range pids {
			seen[pid] = true
		}
		return len(seen)
	}
	first := count()
	eventually(t, "the channel was replaced twice", true, func() bool { return count() >= first+2 })
}

func TestChannelIsReplacedAfterANack(t *testing.T) {
	v := newVhost(t)
	declareFull(t, v, "full")
	c := connect(t, v.URL())
	declareRaw(t, rawChannel(t, v.URL()), "q", false, nil)
	pub, err := c.Publisher(t.Context(), messaging.PublisherConfig{NoConfirm: true})
	check(t, err)
	sent := 0
	awaitNewChannels(t, v, func() {
		for range 5 {
			check(t, pub.Publish(t.Context(), message{Queue: "q", Body: fmt.Append(nil, sent)}, message{Queue: "full"}))
			sent++
		}
	})
	tp := c.tap(subConfig{Queue: "q"})
	for i := range sent { // none lost, doubled or out of order
		tp.next(fmt.Sprint(i), messaging.Ack)
	}
}

func TestPublishGivesUpOnAChannelThatNacksAndThenStalls(t *testing.T) {
	v := newVhost(t)
	declareFull(t, v, "full")
	defer declareSilent(t, v, "unused")()
	c := connect(t, v.URL())
	c.declare("q")
	pub, err := c.Publisher(t.Context(), messaging.PublisherConfig{MaxAttempts: 1})
	check(t, err)
	c.publish(message{Queue: "q"}, message{Queue: "q"}) // the second opens the shared channel
	time.Sleep(200 * time.Millisecond)                  // its tenure passes
	stalled := make(chan error, 1)
	go func() { stalled <- pub.Publish(t.Context(), message{Queue: "silent"}) }()
	eventually(t, "the messages that await a confirm", 1, func() (n int) {
		check(t, v.Node.Eval(&n, `lists:sum([N || Pid <- rabbit_channel:list(),
			[{vhost, Vhost}, {messages_unconfirmed, N}] <- [catch rabbit_channel:info(Pid, [vhost, messages_unconfirmed])], Vhost =:= %s])`, v.Name))
		return n
	})
	err = pub.Publish(t.Context(), message{Queue: "full"})
	equal(t, fmt.Sprint(err, " is unconfirmed"), errors.Is(err, messaging.ErrUnconfirmed), true)
	if err := <-stalled; !errors.Is(err, messaging.ErrUnconfirmed) || errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v; want ErrUnconfirmed before the deadline", err)
	}
	c.publish(message{Queue: "q"})
}

func TestDirectReplyChannelIsReplacedUntilACallGetsThrough(t *testing.T) {
	v := newVhost(t)
	declareFull(t, v, "full")
	server := connect(t, v.URL()).tap(subConfig{Queue: "slow"})
	rpc, err := connect(t, restrictedURL(t, v, "", ".*", ".*")).RPC(t.Context(), messaging.RPCConfig{})
	check(t, err)
	callFull := func() {
		_, err := rpc.Call(t.Context(), message{Queue: "full"})
		equal(t, fmt.Sprint(err, " is unconfirmed"), errors.Is(err, messaging.ErrUnconfirmed), true)
	}
	awaitNewChannels(t, v, callFull)

	answered := make(chan error, 1)
	go func() {
		_, err := rpc.Call(t.Context(), message{Queue: "slow"})
		answered <- err
	}()
	call := receive(t, server.deliveries)
	for start := time.Now(); time.Since(start) < 300*time.Millisecond; { // longer than a channel's tenure
		callFull()
	}
	check(t, call.Settle(messaging.Ack, nil))
	check(t, receive(t, answered))
}

func TestDirectCallsGoOnBehindAStalledOneAndANack(t *testing.T) {
	for name, callsBetween := range map[string]int{"before any got through": 0, "after one got through": 1} {
		t.Run(name, func(t *testing.T) {
			v := newVhost(t)
			declareFull(t, v, "full")
			defer declareSilent(t, v, "unused")()
			connect(t, v.URL()).handle(subConfig{Queue: "echo"}, echo)
			rpc, err := connect(t, restrictedURL(t, v, "", ".*", ".*")).RPC(t.Context(), messaging.RPCConfig{})
			check(t, err)
			call := func(queue string, timeout time.Duration) error {
				ctx, cancel := context.WithTimeout(t.Context(), timeout)
				defer cancel()
				_, err := rpc.Call(ctx, message{Queue: queue})
				return err
			}
			eventually(t, "a call has stalled", true, func() bool { return errors.Is(call("silent", time.Second), messaging.ErrUnconfirmed) })
			for range callsBetween {
				check(t, call("echo", patience))
			}
			equal(t, "a call to a full queue is unconfirmed", errors.Is(call("full", patience), messaging.ErrUnconfirmed), true)
			check(t, call("echo", patience))
		})
	}
}

func TestOneChannelASocket(t *testing.T) {
	c := connect(t, newVhost(t).URL()+"?channel_max=1")
	tp := c.tap(subConfig{Topic: "a", Retry: soon})
	c.handle(subConfig{Queue: "echo"}, echo)
	c.publish(message{Topic: "a"})
	tp.next("", messaging.Requeue)
	tp.next("", messaging.Drop)
	c.awaitDeadLetters(tp.Queue(), 1)
	rpc, err := c.RPC(t.Context(), messaging.RPCConfig{Name: "caller"})
	check(t, err)
	_, err = rpc.Call(t.Context(), message{Queue: "echo"})
	check(t, err)

	consumer, err := c.Consumer(t.Context(), messaging.ConsumerConfig{Name: "named"})
	check(t, err)
	_, err = consumer.Subscribe(t.Context(), subConfig{Topology: messaging.Topology{Queues: []messaging.Queue{{}}}}, echo)
	refusal(t, err, messaging.ErrInvalid, "channel_max")
}
