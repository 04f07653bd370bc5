package conformance

import (
	"context"
	"sync/atomic"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// livesToConvict is how many consumers a poison message may kill.
const livesToConvict = 2 * (driver.SuspectAfter + driver.ConvictAfter)

var attemptCases = []testCase{
	{attempts, "CrashUsesUpNoAttempt", func(s *scene) {
		c, lost := s.connect(), s.connect()
		cfg := subConfig{Queue: c.newQueue("a"), Retry: oneTry}
		s.equal("Redelivered at first", lost.hold(cfg).attempt("a", 1).Redelivered, false)
		lost.crash()
		s.equal("Redelivered after a crash", c.subscribe(cfg).attempt("a", 1).Redelivered, true)
	}},
	{attempts, "CrashKeepsTheAttemptsUsedSoFar", func(s *scene) {
		c, lost := s.connect(), s.connect()
		cfg := subConfig{Queue: c.newQueue("a"), Retry: soon}
		tp := lost.hold(cfg)
		tp.one("a").requeue()
		tp.attempt("a", 2)
		c.expectNoMore(tp)
		lost.crash()
		// A broker may also repeat the first attempt, whose removal was cut off.
		after := c.subscribe(cfg)
		for a := after.await("a")[0]; a.Attempt != 2; a = after.await("a")[0] {
			s.equal("Attempt", a.Attempt, 1)
		}
	}},
	{attempts, "FailureAfterALostLinkUsesUpNoAttempt", func(s *scene) {
		c, release := s.connect(), s.gate()
		var runs atomic.Int32
		tp := c.handle(subConfig{Queue: c.newQueue("a"), Retry: oneTry}, func(context.Context, *delivery) (status, error) {
			if runs.Add(1) > 1 {
				return messaging.Ack, nil
			}
			release.wait()
			return messaging.Requeue, errBoom
		})
		tp.attempt("a", 1)
		c.goDown()
		release.open()
		c.comeBack()
		tp.attempt("a", 1)
	}},
	{attempts, "HandlerCancelledByCloseUsesUpNoAttempt", func(s *scene) {
		c := s.connect()
		cfg := subConfig{Queue: c.newQueue("a"), Retry: oneTry}
		tp := c.handle(cfg, func(ctx context.Context, _ *delivery) (status, error) {
			<-ctx.Done()
			return messaging.Requeue, ctx.Err()
		})
		tp.expect("a")
		s.fails("Close", tp.Close(s.briefly()), context.DeadlineExceeded)
		c.subscribe(cfg).attempt("a", 1)
	}},
	{attempts, "HandingBackAgainAndAgainKillsNoMessage", func(s *scene) {
		c := s.connect()
		cfg := subConfig{Queue: c.newQueue("a"), Retry: oneTry}
		for range livesToConvict + 2 {
			tp := c.hold(cfg)
			tp.attempt("a", 1)
			s.fails("Close with a Pending message", tp.Close(s.briefly()), context.DeadlineExceeded)
		}
		c.subscribe(cfg).attempt("a", 1)
	}},
	{attempts, "PoisonMessageBecomesADeadLetter", withAdmin(func(s *scene) { checkPoison(s, nil, nil) })},
	{attempts, "PoisonMessagesNeighboursAreHandled", withAdmin(func(s *scene) { checkPoison(s, numbered("before", 2), numbered("after", 5)) })},
	{attempts, "MessageThatNeverRanIsNotConvicted", withAdmin(func(s *scene) {
		c, worker, busy := s.connect(), s.connect(), s.gate()
		queue := c.newQueue("slow", "neighbour")
		tp := worker.handle(subConfig{Queue: queue}, busy.ack)
		tp.expect("slow")
		for range 25 {
			worker.bounce()
		}
		busy.open()
		tp.await("neighbour")
		c.expectDead(queue)
	})},
}

// checkPoison runs one consumer after another, each of which dies on meeting
// the poison message, until that is a dead letter and the others are handled.
func checkPoison(s *scene, before, after []string) {
	s.t.Helper()
	const poison = "poison"
	c := s.connect()
	queue := c.newQueue(append(append(before, poison), after...)...)
	handled := s.newTap()

	for lives := 1; ; lives++ {
		if lives > livesToConvict {
			s.fatalf("the poison message has killed %d consumers and is not a dead letter", livesToConvict)
		}
		var killed atomic.Bool
		victim := s.connect()
		victim.handle(subConfig{Queue: queue, Retry: oneTry}, func(ctx context.Context, d *delivery) (status, error) {
			if string(d.Body) == poison {
				killed.Store(true)
			}
			if killed.Load() {
				return messaging.Pending, nil
			}
			handled.record(ctx, d)
			return messaging.Ack, nil
		})
		s.eventually("the poison message is delivered or dead", true, func() any {
			return killed.Load() || c.inspect(queue).DeadLetters > 0
		})
		if !killed.Load() {
			break
		}
		victim.crash()
	}

	for _, a := range handled.await(append(before, after...)...) {
		s.equal("a neighbour's Attempt", a.Attempt, 1)
	}
	s.equal("the reason", c.expectDead(queue, poison)[0].Reason, driver.PoisonReason)
}
