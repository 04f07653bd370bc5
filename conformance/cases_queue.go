package conformance

import (
	"errors"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

var queueCases = []testCase{
	{durability, "QueueCollectsAfterClose", func(s *scene) {
		checkCollects(s, identity{}, identity{}, subConfig{Queue: s.queue("q"), Topic: s.topic("a")}, (*peer).close)
	}},
	{durability, "GroupCollectsAfterClose", func(s *scene) {
		checkCollects(s, identity{}, identity{}, subConfig{Group: "g", Topic: s.topic("a")}, (*peer).close)
	}},
	{durability, "DurableCollectsForAName", func(s *scene) {
		me := identity{Name: s.name("me")}
		checkCollects(s, me, me, subConfig{Durable: true, Topic: s.topic("a")}, (*peer).close)
	}},
	{durability, "DurableCollectsAfterACrash", func(s *scene) {
		me := identity{ID: s.name("id")}
		checkCollects(s, me, me, subConfig{Durable: true, Topic: s.topic("a")}, (*peer).crash)
	}},
	{durability, "DurableFollowsTheIDRatherThanTheName", func(s *scene) {
		before, after := identity{Name: s.name("old"), ID: s.name("id")}, identity{Name: s.name("new"), ID: s.name("id")}
		checkCollects(s, before, after, subConfig{Durable: true, Topic: s.topic("a")}, (*peer).close)
	}},
	{durability, "TemporaryQueueWaitsForARestartedConsumer", func(s *scene) {
		me := identity{ID: s.name("id")}
		checkCollects(s, me, me, subConfig{Topic: s.topic("a")}, (*peer).crash)
	}},
	{durability, "DurableNeedsANameOrID", func(s *scene) {
		s.fails("Subscribe", s.connect().trySubscribe(subConfig{Topic: s.topic("a"), Durable: true}), messaging.ErrInvalid)
	}},
	{durability, "TemporaryQueueGoesAtClose", func(s *scene) {
		c := s.connect()
		me, cfg := c.consumer(identity{Name: s.name("me")}), subConfig{Topic: s.topic("a")}
		tp := me.subscribe(cfg)
		tp.close()
		s.refused("Publish to the closed subscription's queue", c.try(onQueue(tp.Queue(), "a")), messaging.ErrNoRoute)
		c.toTopic(s.topic("a"), "while away")
		c.expectNoMore(me.subscribe(cfg))
	}},
	{durability, "TemporaryQueueLosesNothingInAShortOutage", func(s *scene) {
		c, publisher := s.connect(), s.connect()
		tp := c.subscribe(subConfig{Topic: s.topic("a")})
		c.goDown()
		publisher.toTopic(s.topic("a"), "a", "b")
		c.comeBack()
		tp.await("a", "b")
	}},
	{durability, "TemporaryQueueStaysForItsOtherConsumer", func(s *scene) {
		c, me, cfg := s.connect(), identity{ID: s.name("id")}, subConfig{Topic: s.topic("a")}
		staying, leaving := c.consumer(me).hold(cfg), s.connect().consumer(me).subscribe(cfg)
		leaving.close()
		c.toTopic(s.topic("a"), "a")
		staying.one("a").ack()
		c.expectNoEvent(messaging.EventSubscriptionFailed)
	}},
	{durability, "UnsubscribeDeletesADurableQueueOfItsOwn", func(s *scene) {
		c := s.connect()
		me, cfg := c.consumer(identity{ID: s.name("id")}), subConfig{Topic: s.topic("a"), Durable: true}
		tp := me.subscribe(cfg)
		s.ok("Unsubscribe", tp.Unsubscribe(s.ctx))
		s.refused("Publish to the queue", c.try(onQueue(tp.Queue(), "a")), messaging.ErrNoRoute)
		c.toTopic(s.topic("a"), "while away")
		c.expectNoMore(me.subscribe(cfg))
	}},
	{durability, "UnsubscribeKeepsANamedQueue", func(s *scene) {
		checkUnsubscribeKeeps(s, subConfig{Topic: s.topic("a"), Queue: s.queue("q")})
	}},
	{durability, "UnsubscribeKeepsAGroupsQueue", func(s *scene) {
		checkUnsubscribeKeeps(s, subConfig{Topic: s.topic("a"), Group: "g"})
	}},
	{durability, "DerivedQueueNameIsReadable", func(s *scene) {
		queue := s.connect().subscribe(subConfig{Topic: s.topic("orders"), Group: "billing"}).Queue()
		s.mentions("the queue's name", queue, "orders")
		s.mentions("the queue's name", queue, "billing")
	}},
	{durability, "DerivedQueueNamesDoNotCollide", func(s *scene) {
		c, x := s.connect(), s.name("x")
		taps := []*tap{
			c.subscribe(subConfig{Topic: x, Group: x}),
			c.subscribe(subConfig{From: x, Group: x}),
			c.subscribe(subConfig{Topic: x, From: x, Group: x}),
			c.consumer(identity{ID: x}).subscribe(subConfig{Topic: x}),
			c.subscribe(subConfig{Topic: x + "/a", Group: x}),
			c.subscribe(subConfig{Topic: x + ".a", Group: x}),
			c.subscribe(subConfig{Topic: "a." + x, Group: x}),
			c.subscribe(subConfig{Topic: x, Group: x + ".a"}),
			c.subscribe(subConfig{Topic: padded(x)[:messaging.MaxNameSize-1] + "1", Group: x}),
			c.subscribe(subConfig{Topic: padded(x)[:messaging.MaxNameSize-1] + "2", Group: x}),
		}
		taken := map[string]bool{}
		for _, tp := range taps {
			s.equal("two subscriptions have the queue "+tp.Queue(), taken[tp.Queue()], false)
			taken[tp.Queue()] = true
		}
	}},
	{durability, "RetryPolicyMayChangeBetweenRuns", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.subscribe(subConfig{Queue: queue, Retry: never}).close()
		c.toQueue(queue, "a")
		tp := c.hold(subConfig{Queue: queue, Retry: soon, Prefetch: 5, AckTimeout: time.Hour})
		tp.one("a").requeue()
		tp.attempt("a", 2)
	}},
	{durability, "DeclaringAgainChangesNothing", func(s *scene) {
		c := s.connect()
		c.newQueue("a")
		c.subscribe(subConfig{Queue: s.connect().newQueue("b")}).expect("a", "b")
	}},
	{durability, "DeclareAgreesWithAQueueThatSubscribeMade", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		c.newQueue("a")
		tp.expect("a")
	}},
	{durability, "TransientQueueWorksAsAnyOther", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.declare(queueOnly(messaging.Queue{Name: queue, Transient: true}))
		c.toQueue(queue, "a")
		tp := c.hold(subConfig{Queue: queue, Retry: soon})
		tp.one("a").requeue()
		tp.attempt("a", 2)
	}},
	{durability, "ExclusiveQueueIsOneConnectionsAndGoesWithIt", func(s *scene) {
		owner, rival, queue := s.connect(), s.connect(), s.name("q")
		cfg := subConfig{Queue: queue, Topology: queueOnly(messaging.Queue{Name: queue, Exclusive: true})}
		tp := owner.subscribe(cfg)
		s.fails("a rival's Subscribe", rival.trySubscribe(cfg), messaging.ErrNameTaken)
		rival.toQueue(queue, "a")
		tp.expect("a")
		owner.crash()
		s.eventually("the queue is gone", true, func() any { return errors.Is(rival.try(onQueue(queue, "b")), messaging.ErrNoRoute) })
	}},
	{durability, "AutoDeleteQueueGoesWithItsLastConsumer", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.declare(queueOnly(messaging.Queue{Name: queue, AutoDelete: true}))
		first, last := c.subscribe(subConfig{Queue: queue}), c.subscribe(subConfig{Queue: queue})
		first.close()
		c.expectNoMore(last)
		last.close()
		c.expectGone(queue)
	}},
	{refusing, "BrokersOwnQueueNamesAreRefusedAndSpareTheLink", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: c.newQueue()})
		for _, queue := range []string{"amq." + s.name("q"), "amq.rabbitmq.reply-to." + s.name("q")} {
			s.fails("Declare of "+queue, c.admin.Declare(s.ctx, queueOnly(messaging.Queue{Name: queue})), messaging.ErrInvalid)
			s.fails("Subscribe to "+queue, c.trySubscribe(subConfig{Queue: queue}), messaging.ErrInvalid)
			s.fails("Inspect of "+queue, errOf(c.admin.Inspect(s.ctx, queue)), messaging.ErrNotFound)
			s.fails("Get from "+queue, errOf(c.admin.Get(s.ctx, queue)), messaging.ErrNotFound)
			s.ok("DeleteQueue of "+queue, c.admin.DeleteQueue(s.ctx, queue))
			_ = c.try(onQueue(queue, "a")) // a reply to a caller that has gone may pass for delivered
			s.fails("Subscribe to the existing "+queue, c.trySubscribe(subConfig{Queue: queue, Existing: true}), messaging.ErrNotFound)
		}
		c.expectNoMore(tp)
		c.expectNoEvent(messaging.EventDisconnected)
	})},
	{durability, "UnusedQueueExpires", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.declare(queueOnly(messaging.Queue{Name: queue, Expires: 5 * brief}))
		// Only a publish is sure not to count as a use.
		s.eventually("the queue is gone", true, func() any { return errors.Is(c.try(onQueue(queue, "a")), messaging.ErrNoRoute) })
	}},
	{refusing, "PassiveQueueOnlyChecks", func(s *scene) {
		c, passive := s.connect(), queueOnly(messaging.Queue{Name: s.queue("q"), Passive: true})
		s.fails("a passive Declare", c.admin.Declare(s.ctx, passive), messaging.ErrNotFound)
		c.declare(queueOnly(messaging.Queue{Name: s.queue("q"), MaxLength: 5}))
		c.declare(passive)
	}},
	{refusing, "QueueMismatchNamesTheQueueAndSparesTheLink", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: c.newQueue()})
		err := c.admin.Declare(s.ctx, queueOnly(messaging.Queue{Name: tp.Queue(), MaxLength: 5}))
		s.fails("Declare with another MaxLength", err, messaging.ErrInvalid)
		s.mentions("the error", err.Error(), tp.Queue())
		s.mentions("the error", err.Error(), "length")
		c.expectNoMore(tp)
		c.expectNoEvent(messaging.EventDisconnected)
	}},
}

// checkCollects subscribes to the topic "a" as before, leaves, and wants what
// is published meanwhile when it subscribes again as after.
func checkCollects(s *scene, before, after identity, cfg subConfig, leave func(*peer)) {
	s.t.Helper()
	old := s.connect()
	queue := old.consumer(before).subscribe(cfg).Queue()
	leave(old)
	c := s.connect()
	c.toTopic(s.topic("a"), "a", "b")
	tp := c.consumer(after).subscribe(cfg)
	s.equal("the queue after a restart", tp.Queue(), queue)
	tp.expectAnyOrder("a", "b")
}

func checkUnsubscribeKeeps(s *scene, cfg subConfig) {
	s.t.Helper()
	c := s.connect()
	s.ok("Unsubscribe", c.subscribe(cfg).Unsubscribe(s.ctx))
	c.toTopic(s.topic("a"), "a")
	c.subscribe(cfg).expect("a")
}
