package conformance

import (
	"github.com/ferrymq/ferry/messaging"
)

var adminCases = []testCase{
	{durability, "InspectCountsReadyMessagesAndConsumers", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a", "b", "c")
		c.expectCounts(queue, messaging.QueueInfo{Messages: 3})
		c.hold(subConfig{Queue: queue, Prefetch: 1}).expect("a")
		c.expectCounts(queue, messaging.QueueInfo{Messages: 2, Consumers: 1})
		c.hold(subConfig{Queue: queue, Prefetch: 1}).expect("b")
		c.expectCounts(queue, messaging.QueueInfo{Messages: 1, Consumers: 2})
	})},
	{durability, "InspectCountsDeadLettersButNotWaitingRetries", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a", "b"), Retry: never})
		tp.one("a").requeue()
		tp.one("b").drop()
		tp.close()
		c.expectCounts(tp.Queue(), messaging.QueueInfo{DeadLetters: 1})
	})},
	{durability, "MissingQueueIsNotFound", withAdmin(func(s *scene) {
		admin, queue := s.connect().admin, s.name("missing")
		for method, err := range map[string]error{
			"Inspect":     errOf(admin.Inspect(s.ctx, queue)),
			"Get":         errOf(admin.Get(s.ctx, queue)),
			"DeadLetters": errOf(admin.DeadLetters(s.ctx, queue, 0)),
			"Replay":      errOf(admin.Replay(s.ctx, queue)),
			"Discard":     errOf(admin.Discard(s.ctx, queue)),
			"Purge":       errOf(admin.Purge(s.ctx, queue)),
		} {
			s.fails(method, err, messaging.ErrNotFound)
		}
		s.ok("DeleteQueue", admin.DeleteQueue(s.ctx, queue))
	})},
	{durability, "PurgeDeletesOnlyReadyMessages", withAdmin(func(s *scene) {
		c, holder := s.connect(), s.connect()
		queue := c.newQueue("dead", "held", "a", "b")
		tp := holder.hold(subConfig{Queue: queue, Prefetch: 1})
		tp.one("dead").drop()
		tp.expect("held")
		c.expectCounts(queue, messaging.QueueInfo{Messages: 2, Consumers: 1, DeadLetters: 1})
		n, err := c.admin.Purge(s.ctx, queue)
		s.ok("Purge", err)
		s.equal("the count from Purge", n, 2)
		holder.crash()
		after := c.subscribe(subConfig{Queue: queue})
		after.expect("held")
		c.expectNoMore(after)
		c.expectDead(queue, "dead")
	})},
	{durability, "DeleteQueueTakesMessagesDeadLettersAndBindings", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("dead"), Topic: s.topic("a")})
		tp.one("dead").drop()
		tp.close()
		c.toQueue(tp.Queue(), "ready")
		s.ok("DeleteQueue", c.admin.DeleteQueue(s.ctx, tp.Queue()))
		c.expectGone(tp.Queue())
		queue := c.newQueue()
		c.toTopic(s.topic("a"), "by the old binding")
		c.expectEmpty(queue)
		c.expectDead(queue)
	})},
	{durability, "DeleteQueueTakesWaitingRetries", withAdmin(func(s *scene) {
		c := s.connect()
		cfg := subConfig{Queue: c.newQueue("a"), Retry: messaging.RetryPolicy{Delay: 10 * brief}}
		tp := c.hold(cfg)
		tp.one("a").requeue()
		tp.close()
		s.ok("DeleteQueue", c.admin.DeleteQueue(s.ctx, cfg.Queue))
		c.expectNoRetry(c.hold(cfg))
	})},
	{atLeastOnce, "GetTakesMessagesInOrderUntilEmpty", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a", "b", "c")
		for i, body := range []string{"a", "b", "c"} {
			a := c.get(queue, body)
			s.equal("Remaining", a.Remaining, 2-i)
			s.equal("Attempt", a.Attempt, 1)
			a.ack()
		}
		s.fails("Get on an empty queue", errOf(c.admin.Get(s.ctx, queue)), messaging.ErrEmpty)
	})},
	{settling, "GetIsSettledOnceAndByItself", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("unsettled", "acked")
		c.get(queue, "unsettled")
		acked := c.get(queue, "acked")
		acked.ack()
		s.fails("a second Settle", acked.Settle(messaging.Requeue, nil), messaging.ErrClosed)
		c.close()
		after := s.connect()
		tp := after.subscribe(subConfig{Queue: queue})
		tp.attempt("unsettled", 1)
		after.expectNoMore(tp)
	})},
	{retrying, "GetRequeuesUnderTheDefaultPolicy", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a")
		c.get(queue, "a").requeue()
		c.subscribe(subConfig{Queue: queue}).attempt("a", 2)
	})},
	{deadLetters, "GetMayBeDropped", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a")
		c.get(queue, "a").drop()
		s.mentions("the reason", c.expectDead(queue, "a")[0].Reason, errBoom.Error())
	})},
	{attempts, "GetReturnsToItsQueueWhenTheLinkDrops", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a")
		stale := c.get(queue, "a")
		c.bounce()
		s.fails("Settle from the old link", stale.Settle(messaging.Ack, nil), messaging.ErrClosed)
		c.subscribe(subConfig{Queue: queue}).attempt("a", 1)
	})},
	{fidelity, "GetPassesOverAnExpiredMessage", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("first")
		c.send(message{Queue: queue, Body: []byte("expired"), TTL: brief}, onQueue(queue, "last"))
		outlast(brief)
		c.get(queue, "first").ack()
		c.get(queue, "last").ack()
		s.fails("a third Get", errOf(c.admin.Get(s.ctx, queue)), messaging.ErrEmpty)
	})},
}
