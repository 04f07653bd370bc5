package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/google/uuid"

	"github.com/ferrymq/ferry/messaging"
)

var publishCases = []testCase{
	{confirmed, "QueueKeepsMessagesForALaterSubscriber", func(s *scene) {
		queue := s.connect().newQueue("a", "b", "c")
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: queue})
		tp.expect("a", "b", "c")
		c.expectNoMore(tp)
	}},
	{confirmed, "MessageIsThereWhenPublishReturns", withAdmin(func(s *scene) {
		c, other := s.connect(), s.connect()
		queue := c.newQueue()
		for _, body := range numbered("m", 10) {
			c.toQueue(queue, body)
			other.get(queue, body).ack()
		}
	})},
	{confirmed, "BatchSurvivesThePublishersCrash", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 200)
		queue := c.newQueue(bodies...)
		c.crash()
		s.connect().subscribe(subConfig{Queue: queue}).expect(bodies...)
	}},
	{confirmed, "TopicMessageIsInEveryQueueAfterThePublishersCrash", func(s *scene) {
		c, publisher, groups := s.connect(), s.connect(), numbered("g", 3)
		for _, group := range groups {
			c.subscribe(subConfig{Topic: s.topic("a"), Group: group}).close()
		}
		publisher.toTopic(s.topic("a"), "a")
		publisher.crash()
		for _, group := range groups {
			c.subscribe(subConfig{Topic: s.topic("a"), Group: group}).expect("a")
		}
	}},
	{confirmed, "ConcurrentPublishesEachArriveOnce", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 64)
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		s.startEach("Publish", len(bodies), func(i int) error { return c.try(onQueue(tp.Queue(), bodies[i])) }).succeeds()
		tp.expectAnyOrder(bodies...)
		c.expectNoMore(tp)
	}},
	{confirmed, "NoMessagesIsNoError", func(s *scene) { s.connect().send() }},
	{confirmed, "TopicWithNoSubscriberIsNoError", func(s *scene) { s.connect().toTopic(s.topic("a"), "a") }},
	{confirmed, "MandatoryTopicNeedsASubscriber", withMandatory(func(s *scene) {
		c := s.connect()
		mandatory := c.publisher(pubConfig{Mandatory: true})
		s.refused("Publish with no subscriber", mandatory.try(onTopic(s.topic("a"), "early")), messaging.ErrNoRoute)
		tp := c.subscribe(subConfig{Topic: s.topic("a")})
		mandatory.toTopic(s.topic("a"), "a")
		tp.expect("a")
		tp.close()
		s.refused("Publish after the subscriber left", mandatory.try(onTopic(s.topic("a"), "late")), messaging.ErrNoRoute)
	})},
	{confirmed, "MandatoryIgnoresASubscriberToAnotherPublisher", withMandatory(func(s *scene) {
		c := s.connect()
		c.subscribe(subConfig{Topic: s.topic("a"), From: s.name("other")})
		mandatory := c.publisher(pubConfig{Name: s.name("me"), Mandatory: true})
		s.refused("Publish", mandatory.try(onTopic(s.topic("a"), "a")), messaging.ErrNoRoute)
	})},
	{confirmed, "EmptyIDBecomesANewUUID", func(s *scene) {
		c := s.connect()
		got := c.subscribe(subConfig{Queue: c.newQueue("a", "b")}).expect("a", "b")
		s.ok("reading the first ID as a UUID", uuid.Validate(got[0].ID))
		s.ok("reading the second ID as a UUID", uuid.Validate(got[1].ID))
		s.equal("two messages have one ID", got[0].ID == got[1].ID, false)
	}},
	{confirmed, "MessagesWithOneIDAreAllDelivered", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		c.send(copies(message{Queue: tp.Queue(), ID: "same"}, "a", "b", "c")...)
		tp.expect("a", "b", "c")
	}},
	{confirmed, "OutcomesAreHonestAcrossCuts", func(s *scene) {
		tp, outcomes := publishAcrossCuts(s, pubConfig{MaxAttempts: 1})
		seen := tp.seen()
		for body, err := range outcomes {
			if arrived := slices.Contains(seen, body); arrived != (err == nil) && !errors.Is(err, messaging.ErrUnconfirmed) {
				s.fatalf("Publish of %q gave the error %v, yet whether it arrived is %v", body, err, arrived)
			}
		}
	}},
	{confirmed, "ResendKeepsTheID", func(s *scene) {
		tp, outcomes := publishAcrossCuts(s, pubConfig{MaxAttempts: -1})
		ids := map[string]string{}
		for _, a := range tp.arrivals.all() {
			if id, resent := ids[a.body]; resent {
				s.equal("the ID of a second copy", a.ID, id)
			}
			ids[a.body] = a.ID
		}
		for body, err := range outcomes {
			s.ok("Publish with no limit on attempts", err)
			s.equal("the confirmed message "+body+" arrived", ids[body] != "", true)
		}
	}},
	{confirmed, "FullQueueIsUnconfirmedAndDropsNothing", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		limited := c.publisher(pubConfig{MaxAttempts: 1, Topology: queueOnly(messaging.Queue{Name: queue, MaxLength: 3})})
		var taken []string
		var err error
		for _, body := range numbered("m", 50) {
			if err = limited.try(onQueue(queue, body)); err != nil {
				break
			}
			taken = append(taken, body)
		}
		s.fails("Publish to a full queue", err, messaging.ErrUnconfirmed)
		s.equal("the queue took its MaxLength first", len(taken) >= 3, true)
		c.subscribe(subConfig{Queue: queue}).expect(taken...)
	}},
	{confirmed, "NoConfirmDeliversOnALiveLink", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Topic: s.topic("a")})
		c.publisher(pubConfig{NoConfirm: true}).toTopic(s.topic("a"), "a")
		tp.expect("a")
	}},
	{confirmed, "PublisherDeclaresItsTopology", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.publisher(pubConfig{Topology: queueOnly(messaging.Queue{Name: queue})}).toQueue(queue, "a")
		c.subscribe(subConfig{Queue: queue}).expect("a")
	}},

	{isolated, "MissingQueueIsNoRoute", func(s *scene) {
		err := s.connect().try(onQueue(s.queue("missing"), "a"))
		s.refused("Publish", err, messaging.ErrNoRoute)
		s.mentions("the error", err.Error(), s.queue("missing"))
	}},
	{isolated, "RefusedMessageIsNotDeliveredLater", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		s.refused("Publish", c.try(onQueue(queue, "a")), messaging.ErrNoRoute)
		c.expectEmpty(queue)
	}},
	{isolated, "DeletedQueueIsNoRoute", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a")
		s.ok("DeleteQueue", s.connect().admin.DeleteQueue(s.ctx, queue))
		s.refused("Publish", c.try(onQueue(queue, "b")), messaging.ErrNoRoute)
	})},
	{isolated, "MissingExchangeIsNoRouteUntilDeclared", withExchanges(func(s *scene) {
		c := s.connect()
		s.refused("Publish", c.try(onExchange(s.exchange("x"), "k", "early")), messaging.ErrNoRoute)
		tp := c.bound("q", messaging.Exchange{Name: s.exchange("x")}, messaging.Binding{RoutingKey: "k"})
		c.send(onExchange(s.exchange("x"), "k", "a"))
		tp.expect("a")
	})},
	{isolated, "MissingQueueSparesItsBatch", func(s *scene) {
		checkBatchSpared(s, pubConfig{}, onQueue(s.queue("missing"), "bad"), messaging.ErrNoRoute)
	}},
	{isolated, "InvalidMessageSparesItsBatch", func(s *scene) {
		checkBatchSpared(s, pubConfig{}, message{Body: []byte("no address")}, messaging.ErrInvalid)
	}},
	{isolated, "UnroutedMandatorySparesItsBatch", withMandatory(func(s *scene) {
		checkBatchSpared(s, pubConfig{Mandatory: true}, onTopic(s.topic("unheard"), "bad"), messaging.ErrNoRoute)
	})},
	{isolated, "MissingExchangeSparesItsBatch", withExchanges(func(s *scene) {
		checkBatchSpared(s, pubConfig{}, onExchange(s.exchange("missing"), "k", "bad"), messaging.ErrNoRoute)
	})},
	{isolated, "FailureIsToldApartFromAMessageWithTheSameID", func(s *scene) {
		c := s.connect()
		good, bad := message{Queue: c.newQueue(), ID: "same"}, message{Queue: s.queue("missing"), ID: "same"}
		c.expectBatch([]message{good, bad, good, bad}, nil, messaging.ErrNoRoute, nil, messaging.ErrNoRoute)
	}},
	{isolated, "MissingQueueSparesOtherGoroutines", func(s *scene) {
		checkOthersSpared(s, onQueue(s.queue("missing"), "bad"))
	}},
	{isolated, "MissingExchangeSparesOtherGoroutines", withExchanges(func(s *scene) {
		checkOthersSpared(s, onExchange(s.exchange("missing"), "k", "bad"))
	})},
	{isolated, "MissingExchangeHidesNothingUnderNoConfirm", withExchanges(func(s *scene) {
		c, bodies := s.connect(), numbered("m", 20)
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		hasty := c.publisher(pubConfig{NoConfirm: true})
		for _, body := range bodies {
			_ = hasty.try(onExchange(s.exchange("missing"), "k", "bad")) // need not be noticed
			hasty.toQueue(tp.Queue(), body)
		}
		tp.expect(bodies...)
	})},

	{waiting, "PublishWaitsForTheLink", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 20)
		queue := c.newQueue()
		c.goDown()
		patient := s.startEach("Publish during an outage", len(bodies), func(i int) error { return c.try(onQueue(queue, bodies[i])) })
		c.event(messaging.EventConnectFailed)
		patient.stillWaits()
		c.comeBack()
		patient.succeeds()
		c.subscribe(subConfig{Queue: queue}).expectAnyOrder(bodies...)
	}},
	{waiting, "PublishReturnsByItsDeadlineAndSendsNothingLater", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		c.goDown()
		ctx := s.briefly()
		err := s.start("Publish", func() error { return c.pub.Publish(ctx, onQueue(queue, "late")) }).result()
		s.refused("Publish during an outage", err, context.DeadlineExceeded)
		c.comeBack()
		c.expectEmpty(queue)
	}},
	{waiting, "PublishReturnsWhenCancelled", func(s *scene) {
		c, caller := s.connect(), s.gate()
		c.goDown()
		publish := s.start("Publish during an outage", func() error { return c.pub.Publish(caller.ctx, onTopic(s.topic("a"), "a")) })
		c.event(messaging.EventConnectFailed)
		caller.open()
		publish.fails(context.Canceled)
	}},
	{waiting, "EndedContextSendsNothingAndSparesTheLink", func(s *scene) {
		c, caller := s.connect(), s.gate()
		queue := c.newQueue()
		caller.open()
		s.refused("Publish", c.pub.Publish(caller.ctx, onQueue(queue, "a")), context.Canceled)
		c.expectEmpty(queue)
		c.expectNoEvent(messaging.EventDisconnected)
	}},
	{waiting, "NoConfirmDoesNotPileUpDuringAnOutage", func(s *scene) {
		c := s.connect()
		hasty := c.publisher(pubConfig{NoConfirm: true})
		c.goDown()
		var err error
		m := message{Topic: s.topic("a"), Body: make([]byte, 1<<20)}
		for i := 0; i < 128 && err == nil; i++ {
			err = hasty.pub.Publish(s.briefly(), m)
		}
		s.fails("publishing 128 MiB during an outage", err, context.DeadlineExceeded)
	}},
}

// publishAcrossCuts publishes from several goroutines while their link is cut
// again and again. It returns a tap that has read all that arrived, and the
// outcome for each body.
func publishAcrossCuts(s *scene, cfg pubConfig) (*tap, map[string]error) {
	const publishers, cuts = 4, 3
	type outcome struct {
		body string
		err  error
	}
	c, shaky, enough := s.connect(), s.connect(), s.gate()
	tp := c.subscribe(subConfig{Queue: s.queue("q")})
	out, outcomes := shaky.publisher(cfg), newFeed[outcome]()
	// Publishers run a little ahead of the case, however fast the broker is.
	turns := make(chan struct{}, 8*publishers)
	publishing := s.startEach("Publish", publishers, func(i int) error {
		for n := 0; ; n++ {
			select {
			case turns <- struct{}{}:
			case <-enough.ctx.Done():
				return nil
			}
			body := fmt.Sprintf("p%d-%d", i, n)
			outcomes.add(outcome{body, out.try(onQueue(tp.Queue(), body))})
		}
	})
	for range cuts {
		for range 2 * cap(turns) {
			take(s, outcomes, "a Publish to return")
			<-turns
		}
		shaky.bounce()
	}
	enough.open()
	publishing.succeeds()
	c.toQueue(tp.Queue(), marker)
	tp.await(marker)

	byBody := map[string]error{}
	for _, o := range outcomes.all() {
		byBody[o.body] = o.err
	}
	return tp, byBody
}

// checkBatchSpared publishes bad between good messages.
func checkBatchSpared(s *scene, cfg pubConfig, bad message, want error) {
	s.t.Helper()
	c := s.connect()
	tp := c.subscribe(subConfig{Topic: s.topic("a")})
	batch := []message{onTopic(s.topic("a"), "a"), bad, onQueue(tp.Queue(), "b"), bad, onTopic(s.topic("a"), "c")}
	c.publisher(cfg).expectBatch(batch, nil, want, nil, want, nil)
	tp.expect("a", "b", "c")
	c.expectNoMore(tp)
}

// checkOthersSpared publishes bad, which has no route, while other goroutines
// use the same publisher.
func checkOthersSpared(s *scene, bad message) {
	s.t.Helper()
	const goroutines, each = 4, 10
	c := s.connect()
	tp := c.subscribe(subConfig{Queue: s.queue("q")})
	good := s.startEach("a good Publish", goroutines, func(i int) (err error) {
		for n := 0; n < each && err == nil; n++ {
			err = c.try(onQueue(tp.Queue(), "m"+strconv.Itoa(i*each+n)))
		}
		return err
	})
	for range each {
		s.refused("the bad Publish", c.try(bad), messaging.ErrNoRoute)
	}
	good.succeeds()
	tp.expectAnyOrder(numbered("m", goroutines*each)...)
	c.expectNoMore(tp)
}
