package conformance

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

var settleCases = []testCase{
	{settling, "AckRemovesTheMessage", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: c.newQueue("a", "b")})
		tp.expect("a", "b")
		tp.close()
		c.expectEmpty(tp.Queue())
	}},
	{settling, "AckIsSentWithoutWaitingForMore", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a", "b", "c"), Prefetch: 2})
		tp.expect("a", "b")[1].ack()
		tp.expect("c")
	}},
	{settling, "RequeueIsRetried", func(s *scene) { checkRetried(s, always(messaging.Requeue, nil)) }},
	{settling, "AckWithAnErrorIsRetried", func(s *scene) { checkRetried(s, always(messaging.Ack, errBoom)) }},
	{settling, "PendingWithAnErrorIsRetried", func(s *scene) { checkRetried(s, always(messaging.Pending, errBoom)) }},
	{settling, "UnknownStatusIsRetried", func(s *scene) { checkRetried(s, always(status(42), nil)) }},
	{settling, "PanicIsRetried", func(s *scene) { checkRetried(s, panics) }},
	{settling, "GoexitIsRetried", func(s *scene) {
		checkRetried(s, func(context.Context, *delivery) (status, error) {
			runtime.Goexit() // as t.Fatal does
			return messaging.Ack, nil
		})
	}},
	{settling, "SettlingAckWithACauseIsRetried", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a"), Retry: soon})
		tp.one("a").settle(messaging.Ack, errBoom)
		tp.attempt("a", 2)
	}},
	{settling, "AckTimeoutCancelsAndFailsTheAttempt", func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.newQueue("a"), AckTimeout: brief, Retry: soon}, atFirst(acksWhenCancelled))
		s.until("the handler's context to end", tp.attempt("a", 1).ctx.Done())
		tp.attempt("a", 2)
	}},
	{settling, "AckTimeoutDoesNotWaitForAStuckHandler", func(s *scene) {
		c := s.connect()
		cfg := subConfig{Queue: c.newQueue("a"), AckTimeout: brief, Retry: soon, Concurrency: 2}
		tp := c.handle(cfg, atFirst(s.gate().ack))
		tp.attempt("a", 1)
		tp.attempt("a", 2)
	}},
	{settling, "AckTimeoutCountsFromTheHandlersStart", func(s *scene) {
		c := s.connect()
		queue, began := c.newQueue("a", "b"), time.Now()
		tp := c.handle(subConfig{Queue: queue, AckTimeout: 3 * brief, Retry: never}, acksWhenCancelled)
		s.until("the second handler's context to end", tp.expect("a", "b")[1].ctx.Done())
		s.atLeast("the time that two handlers got", time.Since(began), 6*brief)
	}},
	{settling, "PendingFreesItsWorker", func(s *scene) {
		c := s.connect()
		c.hold(subConfig{Queue: c.newQueue("a", "b", "c")}).expect("a", "b", "c")
	}},
	{settling, "PendingKeepsItsPrefetchSlot", func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a", "b")
		tp := c.hold(subConfig{Queue: queue, Prefetch: 1})
		a := tp.one("a")
		other := c.subscribe(subConfig{Queue: queue})
		other.expect("b")
		other.close()
		c.toQueue(queue, "c")
		a.ack()
		tp.expect("c")
	}},
	{settling, "PendingKeepsItsKey", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: s.queue("q"), Concurrency: 2})
		c.send(copies(message{Queue: tp.Queue(), Key: "k"}, "a", "b")...)
		a := tp.one("a")
		c.expectNoMore(tp)
		a.ack()
		tp.expect("b")
	}},
	{settling, "PendingKeepsItsAckTimeout", func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.newQueue("a"), AckTimeout: brief, Retry: soon}, atFirst(always(messaging.Pending, nil)))
		late := tp.attempt("a", 1)
		tp.attempt("a", 2)
		s.until("the Pending message's context to end", late.ctx.Done())
		s.fails("Settle after the AckTimeout", late.Settle(messaging.Ack, nil), messaging.ErrClosed)
	}},
	{settling, "SettlingOutOfOrderSettlesNoOther", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 6)
		tp := c.hold(subConfig{Queue: c.newQueue(append(bodies, numbered(marker, 3)...)...), Prefetch: len(bodies)})
		held := tp.expect(bodies...)
		for _, i := range []int{5, 0, 3} {
			held[i].ack()
		}
		tp.expect(numbered(marker, 3)...) // so the broker has the three settlements
		c.crash()
		after := s.connect()
		rest := after.subscribe(subConfig{Queue: tp.Queue()})
		rest.expectAnyOrder(append(numbered(marker, 3), "m1", "m2", "m4")...)
		after.expectNoMore(rest)
	}},
	{settling, "FirstSettlementWins", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a"), Retry: soon})
		a := tp.one("a")
		a.ack()
		s.fails("a second Settle", a.Settle(messaging.Requeue, nil), messaging.ErrClosed)
		c.expectNoRetry(tp)
	}},
	{settling, "OneOfConcurrentSettlementsWins", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a"), Retry: soon})
		a := tp.one("a")
		var winners atomic.Int32
		s.startEach("Settle", 8, func(int) error {
			err := a.Settle(messaging.Requeue, nil)
			if err == nil {
				winners.Add(1)
			} else if !errors.Is(err, messaging.ErrClosed) {
				return err
			}
			return nil
		}).succeeds()
		s.equal("the settlements that succeeded", int(winners.Load()), 1)
		tp.attempt("a", 2).ack()
		c.expectNoRetry(tp)
	}},
	{settling, "SettleInTheHandlerBeatsItsResult", func(s *scene) {
		checkRetried(s, func(_ context.Context, d *delivery) (status, error) {
			_ = d.Settle(messaging.Requeue, nil) // shown by the retry
			return messaging.Ack, nil
		})
	}},
	{settling, "SettleAfterTheHandlersResultIsClosed", func(s *scene) {
		c := s.connect()
		got := c.subscribe(subConfig{Queue: c.newQueue("a", "b")}).expect("a", "b")
		s.fails("Settle", got[0].Settle(messaging.Requeue, nil), messaging.ErrClosed)
	}},
	{settling, "SettlingAsPendingIsInvalid", func(s *scene) {
		c := s.connect()
		a := c.hold(subConfig{Queue: c.newQueue("a")}).one("a")
		s.fails("Settle(Pending)", a.Settle(messaging.Pending, nil), messaging.ErrInvalid)
		a.ack()
	}},
	{settling, "NoAckDoesNotRetryAFailure", func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.newQueue("a"), NoAck: true}, always(messaging.Requeue, errBoom))
		tp.expect("a")
		tp.close()
		s.equal("Stats.Retried", tp.Stats().Retried, 0)
		c.expectNoRetry(c.hold(subConfig{Queue: tp.Queue(), Retry: soon}))
	}},
	{settling, "NoAckDoesNotRepeatAfterACrash", func(s *scene) {
		c, lost := s.connect(), s.connect()
		queue := c.newQueue("a")
		cfg := subConfig{Queue: queue, NoAck: true}
		lost.handle(cfg, s.gate().ack).expect("a")
		lost.crash()
		c.expectNoMore(c.subscribe(cfg))
	}},
	{draining, "NoAckLosesNothingAtClose", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 10)
		cfg := subConfig{Queue: c.newQueue(bodies...), NoAck: true, Prefetch: 4}
		tp := c.closeWhileHandling(cfg, bodies[0])
		after := c.subscribe(cfg)
		after.expectAnyOrder(bodies[len(tp.seen()):]...)
		c.expectNoMore(after)
	}},
	{draining, "NoAckClosedAmidABacklogDeadLettersNothing", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 600)
		cfg := subConfig{Queue: c.newQueue(bodies...), NoAck: true, Prefetch: 40}
		var handled []string
		for len(handled) < len(bodies) {
			tp := c.handle(cfg, func(context.Context, *delivery) (status, error) {
				time.Sleep(100 * time.Microsecond) // so that Close finds a backlog
				return messaging.Ack, nil
			})
			tp.next()
			tp.close()
			s.equal("Stats.DeadLettered", tp.Stats().DeadLettered, 0)
			handled = append(handled, tp.seen()...)
		}
		s.equal("the messages handled", slices.Sorted(slices.Values(handled)), slices.Sorted(slices.Values(bodies)))
	}},
}

func panics(context.Context, *delivery) (status, error) { panic(errBoom) }

func acksWhenCancelled(ctx context.Context, _ *delivery) (status, error) {
	<-ctx.Done()
	return messaging.Ack, nil
}

// checkRetried wants a message that h handles to come again, and the
// subscription to carry on.
func checkRetried(s *scene, h messaging.Handler) {
	s.t.Helper()
	c := s.connect()
	tp := c.handle(subConfig{Queue: c.newQueue("a"), Retry: soon}, atFirst(h))
	tp.attempt("a", 1)
	tp.attempt("a", 2)
	tp.close()
	c.expectEmpty(tp.Queue())
}
