package faulttest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
)

func TestBrokerRestartsThenIsKilled(t *testing.T) {
	t.Parallel()
	node := rabbittest.Start(t, rabbittest.Options{})
	s := startScene(t, setup{vhost: node.DefaultVhost(), retryDelay: time.Second})

	check(t, node.Restart())
	s.awaitProgress(25)
	s.drain()
	t.Log("clean restart:", s.ledger.figures())

	s.startLoad()
	s.awaitProgress(25)
	node.Kill()
	check(t, node.Start())
	s.finish()
}

// These faults affect a whole node, so they take turns on one of their own.
func TestBrokerInTrouble(t *testing.T) {
	t.Parallel()
	node := rabbittest.Start(t, rabbittest.Options{})
	t.Run("memory alarm", func(t *testing.T) { testMemoryAlarm(t, node) })
	t.Run("Close during a memory alarm", func(t *testing.T) { testCloseDuringAlarm(t, node) })
	t.Run("reply held up by a memory alarm", func(t *testing.T) { testReplyHeldUp(t, node) })
	t.Run("down at start-up", func(t *testing.T) { testDownAtStartUp(t, node) })
}

func TestBrokerWithTightLimits(t *testing.T) {
	t.Parallel()
	node := rabbittest.Start(t, rabbittest.Options{
		Config:   []string{"channel_max = 4", "consumer_timeout = 3000"},
		Advanced: "[{rabbit, [{channel_tick_interval, 500}]}].",
	})
	t.Run("consumer timeout", func(t *testing.T) { testConsumerTimeout(t, node) })
	t.Run("channel_max", func(t *testing.T) { testChannelMax(t, node) })
}

func testDownAtStartUp(t *testing.T, node *rabbittest.Node) {
	vhost := node.Vhost(t)
	check(t, node.Stop())
	err := onTime(t, "Open", 300*time.Millisecond, func(ctx context.Context) error {
		_, err := transport.Config{URL: vhost.URL(), OnEvent: func(messaging.Event) {}}.Open(ctx)
		return err
	})
	if err == nil || !strings.Contains(err.Error(), node.Addr()) || !strings.Contains(err.Error(), "refused") {
		t.Errorf("Open gave %v, want the address and the cause", err)
	}

	started := make(chan error, 1)
	go func() { started <- node.Start() }()
	s := startScene(t, setup{vhost: vhost})
	check(t, <-started)
	if s.events.count(messaging.EventConnectFailed) == 0 {
		t.Error("no event told of the failed attempts")
	}
	s.finish()
}

// raiseAlarm returns once the broker has blocked the scene's running load.
func raiseAlarm(s *scene) {
	s.t.Helper()
	s.t.Cleanup(func() { check(s.t, s.vhost.Node.SetMemoryAlarm(false)) })
	s.events.expect(s.t, messaging.EventBlocked, func() { check(s.t, s.vhost.Node.SetMemoryAlarm(true)) })
}

// backlog is a queue of messages that its handler starts on when released. It
// requeues a third of them once, drops a third and acknowledges the rest, so
// the failures alone outnumber the prefetch slots. Each has a ReplyTo, as some
// clients always set one, and gets no reply.
type backlog struct {
	release      func()
	first, again atomic.Int32 // handler runs, by attempt
}

const backlogQueue, backlogSize = "backlog", 150

func newBacklog(s *scene) *backlog {
	s.t.Helper()
	gate, release := context.WithCancel(s.t.Context())
	b := &backlog{release: release}
	s.subscribe(messaging.SubscriptionConfig{Queue: backlogQueue, Retry: messaging.RetryPolicy{Delay: 100 * time.Millisecond}},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			<-gate.Done()
			if d.Attempt > 1 {
				b.again.Add(1)
				return messaging.Ack, nil
			}
			b.first.Add(1)
			return messaging.ConsumerStatus(d.Body[0]), nil
		})
	statuses := []messaging.ConsumerStatus{messaging.Ack, messaging.Requeue, messaging.Drop}
	batch := make([]messaging.Message, backlogSize)
	for i := range batch {
		batch[i] = messaging.Message{Queue: backlogQueue, ReplyTo: "unused", Body: []byte{byte(statuses[i%3])}}
	}
	check(s.t, s.publisher.Publish(within(s.t, patience), batch...))
	return b
}

func (b *backlog) awaitFirstAttempts(t *testing.T) {
	t.Helper()
	eventually(t, func() error {
		if n := b.first.Load(); n < backlogSize {
			return fmt.Errorf("the consumer is wedged after %d of %d messages", n, backlogSize)
		}
		return nil
	})
}

func testMemoryAlarm(t *testing.T, node *rabbittest.Node) {
	s := startScene(t, setup{vhost: node.Vhost(t)})
	b := newBacklog(s)
	raiseAlarm(s)
	if err := s.publish(viaQueue, 1)[0]; !errors.Is(err, messaging.ErrBlocked) {
		t.Errorf("Publish gave %v, want ErrBlocked", err)
	}
	if err := s.conn.Health(); !errors.Is(err, messaging.ErrBlocked) {
		t.Errorf("Health is %v, want ErrBlocked", err)
	}
	b.release()
	b.awaitFirstAttempts(t)

	s.events.expect(t, messaging.EventUnblocked, func() { check(t, node.SetMemoryAlarm(false)) })
	eventually(t, func() error {
		info, err := s.conn.Admin().Inspect(within(t, patience), backlogQueue)
		if again := b.again.Load(); err == nil && (again != backlogSize/3 || info.DeadLetters != backlogSize/3) {
			err = fmt.Errorf("%d retries and %d dead letters, want %d of each", again, info.DeadLetters, backlogSize/3)
		}
		return err
	})
	check(t, s.subs[len(s.subs)-1].Close(within(t, patience)))
	s.subs = s.subs[:len(s.subs)-1]
	s.finish()
}

func testReplyHeldUp(t *testing.T, node *rabbittest.Node) {
	s, proxy := startProxiedOn(t, node, setup{})
	s.drain()
	b := newBacklog(s)
	ctx := within(t, patience)
	calls := make(chan *messaging.Delivery, 1)
	s.subscribe(messaging.SubscriptionConfig{Queue: "slow"}, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		calls <- d
		return messaging.Pending, nil
	})
	answered := make(chan error, 1)
	go func() {
		_, err := s.rpc.Call(ctx, messaging.Message{Queue: "slow"})
		answered <- err
	}()
	call := receive(t, "the call", calls)

	proxy.Freeze()
	check(t, call.Reply(ctx, messaging.Message{Body: make([]byte, 4<<10)}))
	check(t, call.Settle(messaging.Ack, nil))
	t.Cleanup(func() { check(t, node.SetMemoryAlarm(false)) })
	check(t, node.SetMemoryAlarm(true))
	eventually(t, func() error { return node.Eval(nil, `[_ | _] = rabbit_alarm:get_alarms(), ok`) })
	s.events.expect(t, messaging.EventBlocked, proxy.Restore)
	b.release()
	b.awaitFirstAttempts(t)
	check(t, node.SetMemoryAlarm(false))
	check(t, receive(t, "the answer", answered))
}

func testCloseDuringAlarm(t *testing.T, node *rabbittest.Node) {
	s := startScene(t, setup{vhost: node.Vhost(t)})
	b := newBacklog(s)
	raiseAlarm(s)
	b.release()
	b.awaitFirstAttempts(t)
	s.stopLoad()
	if err := onTime(t, "Close", time.Second, s.conn.Close); err != nil && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, messaging.ErrBlocked) {
		t.Errorf("Close gave %v", err)
	}
	s.awaitFootprint(footprint{s.closed.goroutines, s.baseline.sockets, 1 << 16})
	check(t, node.SetMemoryAlarm(false))
	s.awaitFootprint(s.closed)

	// What could not be requeued or dropped is still there, in whichever form.
	eventually(t, func() error {
		queues, err := s.vhost.Queues()
		kept := 0
		for _, q := range queues {
			if strings.Contains(q.Name, backlogQueue) {
				kept += q.Ready
			}
		}
		if want := 2 * backlogSize / 3; err == nil && kept < want {
			err = fmt.Errorf("%d messages are kept, want at least %d: %+v", kept, want, queues)
		}
		return err
	})
}

func testConsumerTimeout(t *testing.T, node *rabbittest.Node) {
	s := startScene(t, setup{vhost: node.Vhost(t)})
	deliveries := make(chan *messaging.Delivery, 16)
	s.subscribe(messaging.SubscriptionConfig{Queue: "slow"}, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		deliveries <- d
		return messaging.Pending, nil
	})
	s.rebase()
	s.startLoad()

	var stale *messaging.Delivery
	s.events.expect(t, messaging.EventSubscriptionFailed, func() {
		check(t, s.publisher.Publish(within(t, patience), messaging.Message{Queue: "slow", ID: "held"}))
		stale = receive(t, "the message", deliveries)
	})
	again := receive(t, "the message to come again", deliveries)
	if again.ID != "held" || again.Attempt != 1 || !again.Redelivered {
		t.Errorf("got %q at attempt %d with Redelivered %v, want the same attempt again", again.ID, again.Attempt, again.Redelivered)
	}
	if err := stale.Settle(messaging.Drop, nil); !errors.Is(err, messaging.ErrClosed) {
		t.Errorf("settling the stale delivery gave %v, want ErrClosed", err)
	}
	check(t, again.Settle(messaging.Ack, nil))
	s.finish()
}

func testChannelMax(t *testing.T, node *rabbittest.Node) {
	s := startScene(t, setup{vhost: node.Vhost(t)})

	// More exchanges than channels take turns.
	var topology messaging.Topology
	var batch []messaging.Message
	for i := range 30 {
		topology.Exchanges = append(topology.Exchanges, messaging.Exchange{Name: fmt.Sprint("exchange-", i)})
		batch = append(batch, messaging.Message{Exchange: fmt.Sprint("exchange-", i)})
	}
	check(t, s.conn.Admin().Declare(within(t, patience), topology))
	check(t, s.publisher.Publish(within(t, patience), batch...))

	// The sockets that the first crowd opens stay, and serve the second.
	first := crowd(s)
	s.rebase()
	s.startLoad()
	if second := crowd(s); second < first-4 {
		t.Errorf("%d subscriptions fitted at first, and then only %d", first, second)
	}
	s.finish()
}

// crowd subscribes until no channel is left, which must harm no other
// subscription, then closes those subscriptions and says how many there were.
func crowd(s *scene) int {
	s.t.Helper()
	ctx := within(s.t, patience)
	consumer, err := s.conn.Consumer(ctx, messaging.ConsumerConfig{})
	check(s.t, err)
	check(s.t, s.conn.Admin().Declare(ctx, messaging.Topology{Queues: []messaging.Queue{{Name: "crowded"}}}))
	count := 0
	for ; ; count++ {
		if _, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: "crowded"}, echo); err != nil {
			break
		}
	}
	if !errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), "channel_max") || count < 50 {
		s.t.Errorf("after %d subscriptions Subscribe gave %v, want at least 50 and a refusal that names channel_max", count, err)
	}
	s.awaitProgress(25)
	check(s.t, consumer.Close(ctx))
	return count
}
