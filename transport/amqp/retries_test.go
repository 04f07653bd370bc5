package amqp_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/amqp"
	"github.com/ferrymq/ferry/transport/driver"
)

func TestLongRetryIsPublishedAnewUntilDue(t *testing.T) {
	v := newVhost(t)
	c := connect(t, v.URL())
	tp := c.tap(subConfig{Queue: "q", Retry: soon})
	c.publish(message{Queue: "q"})
	tp.next("", messaging.Requeue)
	tp.next("", messaging.Ack)

	due := time.Now().Add(time.Second).Truncate(time.Millisecond)
	publishRaw(t, rawChannel(t, v.URL()), "", "ferry.retry-long.q", amqp091.Publishing{Body: []byte("late"), Headers: amqp.Table{
		"ferry-attempt": int64(7), "ferry-routing-key": "q", "ferry-due": due.UnixMilli(), "ferry-wake": time.Now().UnixMilli(),
	}})
	equal(t, "Attempt", tp.next("late", messaging.Ack).Attempt, 7)
	equal(t, "it came early", time.Now().Before(due), false)
}

func TestShortRetryPassesABacklogOfLongOnes(t *testing.T) {
	const backlog = 300 // several windows
	v := newVhost(t)
	c := connect(t, v.URL())
	slow := c.handle(subConfig{Queue: "q", Retry: messaging.RetryPolicy{Delay: time.Hour}},
		func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
			return messaging.Requeue, nil
		})
	c.publish(slices.Repeat([]message{{Queue: "q"}}, backlog)...)
	eventually(t, "the retries", backlog, func() int { return slow.Stats().Retried })
	check(t, slow.Close(t.Context()))

	tp := c.tap(subConfig{Queue: "q", Retry: soon})
	c.publish(message{Queue: "q", Body: []byte("quick")})
	tp.next("quick", messaging.Requeue)
	tp.next("quick", messaging.Ack)
	eventually(t, "the long retries held, and those left at the broker", [2]int{64, backlog - 64}, func() (counts [2]int) {
		queues, err := v.Queues()
		check(t, err)
		for _, q := range queues {
			if q.Name == "ferry.retry-long.q" {
				counts = [2]int{q.Unacked, q.Ready}
			}
		}
		return counts
	})
}

func TestRunningSubscriptionBringsBackAnothersFirstRetry(t *testing.T) {
	for name, sideQueues := range map[string][]string{
		"with no side queues": nil,
		"with side queues that nobody announced": {
			"ferry.retry-2s.q", "ferry.retry-16s.q", "ferry.retry-2m.q", "ferry.retry-long.q", "ferry.suspect.q",
		},
	} {
		t.Run(name, func(t *testing.T) {
			v := newVhost(t)
			first, second := connect(t, v.URL()), connect(t, v.URL())
			first.declare("q")
			first.publish(message{Queue: "q", Body: []byte("a")})
			d, err := first.Admin().Get(t.Context(), "q")
			check(t, err)
			tp := second.tap(subConfig{Queue: "q"})
			first.declare(sideQueues...)
			check(t, d.Settle(messaging.Requeue, nil))
			check(t, first.Close(t.Context()))
			equal(t, "Attempt", tp.next("a", messaging.Ack).Attempt, 2)
		})
	}
}

func TestRetriesGoOnWhenOneSideQueueIsDeleted(t *testing.T) {
	v := newVhost(t)
	c, raw := connect(t, v.URL()), rawChannel(t, v.URL())
	tp := c.tap(subConfig{Queue: "q", Retry: soon})
	retry := func() {
		c.publish(message{Queue: "q"})
		tp.next("", messaging.Requeue)
		tp.next("", messaging.Ack)
	}
	retry()
	for _, queue := range []string{"ferry.suspect.q", "ferry.retry-16s.q"} {
		_, err := raw.QueueDelete(queue, false, false, false)
		check(t, err)
		eventually(t, "the queues named "+queue, 1, func() int { return len(queueNames(t, v, queue)) })
		retry()
	}
}

func TestHandingBackToASlowBrokerKillsNoMessage(t *testing.T) {
	v := newVhost(t)
	proxy := faultnet.Start(t, v.Node.Addr())
	c := connect(t, v.URL(proxy.Addr()))
	c.declare("q")
	c.publish(message{Queue: "q"})
	for range driver.SuspectAfter + driver.ConvictAfter + 1 {
		tp := c.tap(subConfig{Queue: "q"})
		equal(t, "Attempt", receive(t, tp.deliveries).Attempt, 1)
		proxy.Freeze()
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		refusal(t, tp.Close(ctx), context.DeadlineExceeded)
		cancel()
		proxy.Restore()
	}
}

func TestAMoveThatOutlastsCloseBringsBackNoDeletedQueue(t *testing.T) {
	v := newVhost(t)
	proxy, warnings := faultnet.Start(t, v.Node.Addr()), make(chan error, 16)
	c := connect(t, v.URL())
	tp := connectWith(t, transport.Config{URL: v.URL(proxy.Addr()), OnEvent: func(e messaging.Event) {
		if e.Kind == messaging.EventWarning && strings.Contains(e.Err.Error(), "could not be stored") {
			warnings <- e.Err
		}
	}}).tap(subConfig{Queue: "q", Retry: soon})
	c.publish(message{Queue: "q"})
	d := receive(t, tp.deliveries)
	proxy.Freeze()
	check(t, d.Settle(messaging.Requeue, nil))
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	refusal(t, tp.Close(ctx), context.DeadlineExceeded)
	check(t, c.Admin().DeleteQueue(t.Context(), "q"))
	proxy.Restore()
	eventually(t, "the retry is given up", true, func() bool { return len(warnings) > 0 })
	equal(t, "the side queues", len(queueNames(t, v, ".q")), 0)
}

func TestRetryDoesNotWaitForASilentListener(t *testing.T) {
	v := newVhost(t)
	defer declareSilent(t, v, "ferry.side-queues")()
	c := connect(t, v.URL())
	tp := c.tap(subConfig{Queue: "q", Retry: soon})
	c.publish(message{Queue: "q"})
	tp.next("", messaging.Requeue)
	tp.next("", messaging.Ack)
}

func TestLongestQueueNamesKeepTheirOwnDeadLetters(t *testing.T) {
	c := connect(t, newVhost(t).URL())
	stem := strings.Repeat("é", 127)
	for _, queue := range []string{stem + "a", stem + "b"} {
		tp := c.tap(subConfig{Queue: queue, Retry: soon})
		c.publish(message{Queue: queue})
		tp.next("", messaging.Requeue)
		tp.next("", messaging.Drop)
		check(t, tp.Close(t.Context()))
		c.awaitDeadLetters(queue, 1)
	}
}

func TestManyDeadLetters(t *testing.T) {
	const n = 2500 // several pages
	c := connect(t, newVhost(t).URL())
	sub := c.handle(subConfig{Queue: "q", Prefetch: 512},
		func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
			return messaging.Drop, nil
		})
	msgs := slices.Repeat([]message{{Queue: "q"}}, n)
	for i := range msgs {
		msgs[i].ID = fmt.Sprint(i)
	}
	c.publish(msgs...)
	c.awaitDeadLetters("q", n)
	check(t, sub.Close(t.Context()))

	for _, limit := range []int{0, 3, 0} {
		letters, err := c.Admin().DeadLetters(t.Context(), "q", limit)
		check(t, err)
		if limit == 0 {
			limit = n
		}
		equal(t, "the length of a listing", len(letters), limit)
		for i, letter := range letters {
			equal(t, "an ID in a listing", letter.ID, msgs[i].ID)
		}
	}
	count, err := c.Admin().Discard(t.Context(), "q", "7", "2400")
	check(t, err)
	equal(t, "the discarded", count, 2)
	count, err = c.Admin().Replay(t.Context(), "q")
	check(t, err)
	equal(t, "the replayed", count, n-2)
	info, err := c.Admin().Inspect(t.Context(), "q")
	check(t, err)
	equal(t, "the queue", info, messaging.QueueInfo{Messages: n - 2})
}

func TestCloseKeepsTheAcksBehindAnUnsettledMessage(t *testing.T) {
	const n = 1000
	c := connect(t, newVhost(t).URL())
	tp := c.tap(subConfig{Queue: "q", Prefetch: n})
	c.publish(slices.Repeat([]message{{Queue: "q"}}, n)...)
	held := make([]*messaging.Delivery, n)
	for i := range held {
		held[i] = receive(t, tp.deliveries)
	}
	closed := make(chan error, 1)
	go func() { closed <- tp.Close(t.Context()) }()
	for i := range held {
		check(t, held[n-1-i].Settle(messaging.Ack, nil))
	}
	check(t, receive(t, closed))
	eventually(t, "the queue", messaging.QueueInfo{}, func() messaging.QueueInfo {
		info, err := c.Admin().Inspect(t.Context(), "q")
		check(t, err)
		return info
	})
}
