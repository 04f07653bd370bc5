package conformance

import (
	"context"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

var retryCases = []testCase{
	{retrying, "RetryWaitsItsDelay", func(s *scene) {
		checkDelays(s, subConfig{Retry: messaging.RetryPolicy{Delay: 3 * brief, Backoff: 1}}, 3*brief, 3*brief)
	}},
	{retrying, "DelayIsASecondByDefault", func(s *scene) { checkDelays(s, subConfig{}, time.Second) }},
	{retrying, "DelayDoublesByDefault", func(s *scene) {
		checkDelays(s, subConfig{Retry: messaging.RetryPolicy{Delay: brief}}, brief, 2*brief, 4*brief)
	}},
	{retrying, "DelayGrowsByItsBackoff", func(s *scene) {
		checkDelays(s, subConfig{Retry: messaging.RetryPolicy{Delay: brief, Backoff: 5}}, brief, 5*brief)
	}},
	{retrying, "MaxDelayCapsTheBackoff", func(s *scene) {
		checkDelays(s, subConfig{Retry: messaging.RetryPolicy{Delay: brief, Backoff: 1e12, MaxDelay: 2 * brief}}, brief, 2*brief, 2*brief)
	}},
	{retrying, "WaitingRetryHoldsNoWorkerOrSlot", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 5)
		c.handle(subConfig{Queue: c.newQueue(bodies...), Prefetch: 1, Retry: never}, always(messaging.Requeue, nil)).expect(bodies...)
	}},
	{retrying, "ShortDelayIsNotStuckBehindALongOne", func(s *scene) {
		c := s.connect()
		slow := c.hold(subConfig{Queue: c.newQueue("slow"), Retry: never})
		slow.one("slow").requeue()
		slow.close()
		c.expectNoRetry(c.hold(subConfig{Queue: slow.Queue(), Retry: soon}))
	}},
	{retrying, "RetryReachesOnlyItsOwnQueue", func(s *scene) {
		c := s.connect()
		failing, other := c.hold(subConfig{Topic: s.topic("a"), Retry: soon}), c.subscribe(subConfig{Topic: s.topic("#")})
		c.toTopic(s.topic("a"), "a")
		failing.one("a").requeue()
		failing.attempt("a", 2)
		other.attempt("a", 1)
		c.expectNoMore(other)
	}},
	{retrying, "RetryKeepsTheWholeMessage", func(s *scene) {
		c := s.connect()
		tp, m := c.hold(subConfig{Topic: s.topic("#"), Retry: soon}), fullMessage(message{Topic: s.topic("a.b/c")})
		c.publisher(pubConfig{Name: s.name("p")}).send(m)
		for n := 1; n <= 3; n++ {
			a := tp.attempt(string(m.Body), n)
			s.sameMessage(a.Message, m)
			s.equal("From", a.From, s.name("p"))
			s.equal("Redelivered", a.Redelivered, false)
			a.requeue()
		}
	}},
	{retrying, "RetryKeepsAnExchangeAddress", withExchanges(func(s *scene) {
		c, x, queue := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: "fanout"}, s.queue("q")
		tp := c.hold(subConfig{Queue: queue, Retry: soon, Topology: boundQueue(queue, x, messaging.Binding{})})
		other, m := c.bound("other", x, messaging.Binding{}), fullMessage(message{Exchange: x.Name, RoutingKey: "a.b/c"})
		c.send(m)
		tp.next().requeue()
		s.sameMessage(tp.next().Message, m)
		other.next()
		c.expectNoMore(other)
	})},
	{retrying, "RetryOutlivesItsConsumersClose", func(s *scene) { checkRetryOutlives(s, (*peer).close) }},
	{retrying, "RetryOutlivesItsConsumersCrash", func(s *scene) { checkRetryOutlives(s, (*peer).crash) }},
	{retrying, "ManyRetriesAtOnceEachComeBackOnce", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 100)
		second := s.newTap()
		cfg := subConfig{Queue: c.newQueue(bodies...), Concurrency: 4, Retry: soon}
		tp := c.handle(cfg, func(ctx context.Context, d *delivery) (status, error) {
			if d.Attempt == 1 {
				return messaging.Requeue, nil
			}
			second.record(ctx, d)
			return messaging.Ack, nil
		})
		second.expectAnyOrder(bodies...)
		tp.expectStats(messaging.Stats{Delivered: 200, Acked: 100, Retried: 100})
	}},
	{retrying, "AttemptsMayBeUnlimited", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a"), Retry: messaging.RetryPolicy{MaxAttempts: -1, Delay: time.Millisecond, Backoff: 1}})
		for n := 1; n <= 25; n++ {
			tp.attempt("a", n).requeue()
		}
	}},
	{retrying, "ExistingRetriesAfterItsDelay", func(s *scene) {
		checkDelays(s, subConfig{Existing: true, Retry: messaging.RetryPolicy{Delay: brief}}, brief, 2*brief)
	}},
	{retrying, "ExistingRetryWaitsInItsSlot", func(s *scene) {
		c := s.connect()
		cfg := subConfig{Queue: c.newQueue("a", "b"), Existing: true, Prefetch: 1, Retry: soon}
		tp := c.handle(cfg, atFirst(always(messaging.Requeue, nil)))
		tp.expect("a", "a", "b", "b")
	}},
	{retrying, "ExistingHandsBackAWaitingRetryAtClose", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a"), Existing: true, Retry: never})
		tp.one("a").requeue()
		tp.close()
		c.subscribe(subConfig{Queue: tp.Queue(), Existing: true}).expect("a")
	}},
}

// checkDelays fails a message again and again. Each retry must come, and no
// sooner than its delay.
func checkDelays(s *scene, cfg subConfig, delays ...time.Duration) {
	s.t.Helper()
	c := s.connect()
	cfg.Queue = c.newQueue("a")
	tp := c.hold(cfg)
	a := tp.attempt("a", 1)
	for i, delay := range delays {
		failed := time.Now()
		a.requeue()
		a = tp.attempt("a", i+2)
		s.atLeast("the wait for a retry", a.at.Sub(failed), delay)
	}
}

func checkRetryOutlives(s *scene, leave func(*peer)) {
	s.t.Helper()
	c, old := s.connect(), s.connect()
	m := fullMessage(message{Queue: c.newQueue()})
	c.publisher(pubConfig{Name: s.name("p")}).send(m, onQueue(m.Queue, marker))
	tp := old.handle(subConfig{Queue: m.Queue, Prefetch: 1, Retry: messaging.RetryPolicy{Delay: 5 * brief}}, always(messaging.Requeue, nil))
	tp.expect(string(m.Body), marker) // the slot is free, so the broker has the retry
	leave(old)
	a := c.subscribe(subConfig{Queue: m.Queue}).await(string(m.Body))[0]
	s.equal("Attempt is above 1", a.Attempt > 1, true)
	s.equal("From", a.From, s.name("p"))
	s.sameMessage(a.Message, m)
}
