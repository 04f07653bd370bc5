package conformance

import (
	"context"
	"errors"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

var reconnectCases = []testCase{
	{reconnecting, "OpenTriesUntilTheBrokerIsThere", func(s *scene) {
		failures, cfg := newFeed[messaging.Event](), s.h.Config
		cfg.OnEvent = failures.add
		connector, network := s.h.Dial(s.t, cfg)
		network.Down()
		opening := s.start("Open", func() error {
			conn, err := cfg.OpenConnector(s.ctx, connector)
			if err != nil {
				return err
			}
			return errors.Join(conn.Health(), conn.Close(s.ctx))
		})
		for range 2 {
			s.equal("the event", take(s, failures, "an attempt to connect").Kind, messaging.EventConnectFailed)
		}
		network.Restore()
		opening.succeeds()
	}},
	{reconnecting, "OpenEndsWithItsContext", func(s *scene) {
		s.fails("Open", s.openWhileDown(s.briefly(), time.Hour), context.DeadlineExceeded)
	}},
	{reconnecting, "OpenEndsAtTheConnectTimeout", func(s *scene) {
		began := time.Now()
		s.equal("Open fails", s.openWhileDown(s.ctx, 2*brief) != nil, true)
		s.atLeast("the time that Open tried for", time.Since(began), 2*brief)
	}},
	{reconnecting, "OpensContextDoesNotBoundTheConnection", func(s *scene) {
		opening := s.gate()
		c := s.connectWithin(opening.ctx, nil)
		opening.open()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		c.expectNoEvent(messaging.EventDisconnected)
		c.bounce()
		c.expectNoMore(tp)
	}},
	{reconnecting, "BadURLOrCredentialsFailAtOnce", func(s *scene) {
		refusals := map[string]error{"": messaging.ErrInvalid, "no-such-scheme://": messaging.ErrInvalid}
		if s.h.RefusedURL != "" {
			refusals[s.h.RefusedURL] = messaging.ErrUnauthorized
		}
		for url, want := range refusals {
			events, err := s.tryOpen(url)
			s.fails("Open", err, want)
			s.equal("Open tried again", len(events) > 1, false)
		}
	}},
	{reconnecting, "HealthFollowsTheLink", func(s *scene) {
		c := s.connect()
		s.ok("Health after Open", c.conn.Health())
		c.bounce()
		c.close()
		s.fails("Health after Close", c.conn.Health(), messaging.ErrClosed)
	}},
	{reconnecting, "EverythingIsRestoredAgainAndAgain", func(s *scene) {
		c, topic := s.connect(), s.topic("a")
		out, client := c.publisher(pubConfig{Name: s.name("p")}), c.caller(messaging.RPCConfig{})
		server := c.handle(subConfig{Queue: s.queue("rpc")}, echo)
		taps := []*tap{
			c.subscribe(subConfig{Topic: topic}),
			c.subscribe(subConfig{From: s.name("p"), Group: "g"}),
			c.named("me").subscribe(subConfig{Topic: topic, Durable: true}),
		}
		for _, body := range numbered("m", 4) {
			c.bounce()
			out.toTopic(topic, body)
			for _, tp := range taps {
				s.equal("From", tp.await(body)[0].From, s.name("p"))
			}
			s.ok("Call", client.echoes(onQueue(server.Queue(), body)))
		}
	}},
	{reconnecting, "CutsDuringRecoveryLeaveOneConsumer", withAdmin(func(s *scene) {
		c := s.connect()
		me := c.named("me")
		taps := []*tap{me.subscribe(subConfig{Queue: s.queue("q")}), me.subscribe(subConfig{Topic: s.topic("a")})}
		for i := range 5 {
			c.event(messaging.EventConnected)
			time.Sleep(time.Duration(i) * time.Millisecond) // to land on different steps
			c.network.Cut()
		}
		c.event(messaging.EventConnected)
		c.comeBack()
		c.expectNoMore(taps...)
		for _, tp := range taps {
			c.expectCounts(tp.Queue(), messaging.QueueInfo{Consumers: 1})
		}
	})},
	{reconnecting, "CutsUnderLoadLoseNothing", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 300)
		queue := c.newQueue(bodies...)
		handled, turns := s.newTap(), make(chan struct{}, len(bodies))
		c.handle(subConfig{Queue: queue, Concurrency: 4, Retry: soon}, func(ctx context.Context, d *delivery) (status, error) {
			if d.Attempt == 1 && d.Body[len(d.Body)-1] == '7' {
				return messaging.Requeue, nil
			}
			select {
			case <-turns:
			case <-s.ctx.Done():
			}
			handled.record(ctx, d)
			return messaging.Ack, nil
		})
		for range 3 {
			for range 60 {
				turns <- struct{}{}
			}
			s.eventually("the handlers have caught up", true, func() any { return len(turns) < 30 })
			c.goDown()
			c.network.Restore()
		}
		close(turns)
		handled.await(bodies...)
	}},
	{reconnecting, "SubscribeWaitsForTheLink", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.goDown()
		subscribing := s.start("Subscribe during an outage", func() error { return c.trySubscribe(subConfig{Queue: queue}) })
		c.event(messaging.EventConnectFailed)
		c.comeBack()
		subscribing.succeeds()
		c.toQueue(queue, "a")
	}},
	{reconnecting, "FailedSubscribeIsNotRestored", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		c.goDown()
		s.fails("Subscribe", errOf(c.cons.Subscribe(s.briefly(), subConfig{Queue: queue}, echo)), context.DeadlineExceeded)
		c.comeBack()
		c.expectSoleConsumer(queue)
	}},
	{reconnecting, "ClosedSubscriptionIsNotRestored", func(s *scene) {
		c := s.connect()
		before, during := c.subscribe(subConfig{Queue: s.queue("q")}), c.subscribe(subConfig{Queue: s.queue("q")})
		before.close()
		c.goDown()
		during.close()
		c.comeBack()
		c.expectSoleConsumer(s.queue("q"))
	}},
	{reconnecting, "PublishersTopologyIsDeclaredAgain", withAdmin(func(s *scene) {
		c, other, queue := s.connect(), s.connect(), s.queue("q")
		out := c.publisher(pubConfig{Topology: queueOnly(messaging.Queue{Name: queue})})
		c.goDown()
		s.ok("DeleteQueue", other.admin.DeleteQueue(s.ctx, queue))
		publish := s.start("Publish", func() error { return out.try(onQueue(queue, "a")) })
		c.comeBack()
		publish.succeeds()
		other.get(queue, "a").ack()
	})},
	{reconnecting, "SubscriptionsTopologyIsDeclaredAgain", withExchanges(withAdmin(func(s *scene) {
		c, other, x := s.connect(), s.connect(), messaging.Exchange{Name: s.exchange("x")}
		tp := c.subscribe(subConfig{Queue: s.queue("q"), Topology: boundQueue(s.queue("q"), x, messaging.Binding{RoutingKey: "k"})})
		c.goDown()
		s.ok("DeleteExchange", other.admin.DeleteExchange(s.ctx, x.Name))
		c.comeBack()
		other.send(onExchange(x.Name, "k", "a"))
		tp.expect("a")
	}))},
	{reconnecting, "PublisherDeclaresItsDeletedExchangeAgain", withExchanges(withAdmin(func(s *scene) {
		c, x, queue := s.connect(), messaging.Exchange{Name: s.exchange("x")}, s.queue("q")
		out := c.publisher(pubConfig{Topology: boundQueue(queue, x, messaging.Binding{RoutingKey: "k"})})
		s.ok("DeleteExchange", s.connect().admin.DeleteExchange(s.ctx, x.Name))
		out.send(onExchange(x.Name, "k", "a"))
		c.get(queue, "a").ack()
	}))},
	{reconnecting, "UnnamedQueueIsMadeAnew", withExchanges(func(s *scene) {
		c := s.connect()
		tp := c.subscribe(unnamedQueueOn(s.exchange("x")))
		old := tp.Queue()
		c.bounce()
		s.equal("the queue has its old name", tp.Queue() == old, false)
		c.send(onExchange(s.exchange("x"), "", "a"))
		tp.expect("a")
	})},
	{reconnecting, "DeletedQueueIsDeclaredAndBoundAgain", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Topic: s.topic("a"), Group: "g", Retry: soon})
		for _, body := range []string{"a", "b"} {
			s.ok("DeleteQueue", s.connect().admin.DeleteQueue(s.ctx, tp.Queue()))
			s.equal("the event's Queue", c.event(messaging.EventSubscriptionFailed).Queue, tp.Queue())
			c.event(messaging.EventSubscribed)
			c.toTopic(s.topic("a"), body)
			tp.await(body)[0].requeue()
			tp.attempt(body, 2).drop()
			c.expectDead(tp.Queue(), body)
		}
	})},
	{reconnecting, "ExistingWaitsForItsDeletedQueue", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: c.newQueue(), Existing: true})
		s.ok("DeleteQueue", c.admin.DeleteQueue(s.ctx, tp.Queue()))
		s.eventually("Health says that the queue is missing", true, func() any { return errors.Is(c.conn.Health(), messaging.ErrNotFound) })
		c.newQueue("a")
		tp.expect("a")
		c.comeBack()
	})},
	{reconnecting, "StaleAckSettlesNoOtherMessage", func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a", "b")
		tp := c.hold(subConfig{Queue: queue})
		stale := tp.expect("a", "b")
		c.bounce()
		tp.expectAnyOrder("a", "b")
		for _, a := range stale {
			s.fails("Settle from the old link", a.Settle(messaging.Ack, nil), messaging.ErrClosed)
		}
		c.expectNoMore(tp)
		c.crash()
		s.connect().subscribe(subConfig{Queue: queue}).await("a", "b")
	}},
	{reconnecting, "HandlerFromTheOldLinkSettlesNoOtherMessage", func(s *scene) {
		c, release := s.connect(), s.gate()
		queue := c.newQueue("a")
		tp := c.handle(subConfig{Queue: queue, Concurrency: 2}, func(ctx context.Context, d *delivery) (status, error) {
			if d.Redelivered {
				return messaging.Pending, nil
			}
			return release.ack(ctx, d)
		})
		tp.expect("a")
		c.bounce()
		tp.expect("a")
		release.open()
		c.expectNoMore(tp)
		c.crash()
		s.connect().subscribe(subConfig{Queue: queue}).await("a")
	}},
	{reconnecting, "OnceEndsWithItsLink", func(s *scene) {
		c := s.connect()
		once, other := c.subscribe(subConfig{Queue: s.queue("q"), Once: true}), c.subscribe(subConfig{Queue: s.queue("other")})
		s.ok("Err while it runs", once.Err())
		c.goDown()
		s.until("the subscription to end", once.Done())
		s.equal("Err is nil", once.Err() == nil, false)
		c.network.Restore()
		c.expectNoMore(other)
		c.expectSoleConsumer(once.Queue())
	}},
	{refusing, "DriverLacksWhatItsHarnessSays", func(s *scene) {
		connector, _ := s.h.Dial(s.t, s.h.Config)
		info := connector.Info()
		s.equal("Info.Lacks", info.Lacks, s.h.Lacks)
		s.equal("Info.System is empty", info.System == "", false)
		link, err := transport.Link(s.ctx, s.connect().conn)
		s.ok("Link", err)
		_, administers := link.(driver.Admin)
		s.equal("the link implements driver.Admin", administers, !s.h.LacksAdmin)
	}},
}

// expectSoleConsumer proves that nobody consumes a queue: a new consumer gets
// all that is put on it.
func (p *peer) expectSoleConsumer(queue string) {
	p.s.t.Helper()
	tp := p.subscribe(subConfig{Queue: queue})
	for _, body := range numbered("only", 4) {
		p.toQueue(queue, body)
		tp.expect(body)
	}
}

// openWhileDown returns the error of an Open that cannot reach the broker.
func (s *scene) openWhileDown(ctx context.Context, connectTimeout time.Duration) error {
	s.t.Helper()
	cfg := s.h.Config
	cfg.ConnectTimeout = connectTimeout
	connector, network := s.h.Dial(s.t, cfg)
	network.Down()
	return s.start("Open", func() error {
		conn, err := cfg.OpenConnector(ctx, connector)
		if err == nil {
			return conn.Close(s.ctx)
		}
		return err
	}).result()
}

// tryOpen returns the events and the error of an Open that should fail.
func (s *scene) tryOpen(url string) ([]messaging.Event, error) {
	s.t.Helper()
	events, cfg := newFeed[messaging.Event](), s.h.Config
	cfg.URL, cfg.Credentials, cfg.OnEvent = url, nil, events.add
	err := s.start("Open", func() error {
		conn, err := cfg.Open(s.ctx)
		if err == nil {
			return conn.Close(s.ctx)
		}
		return err
	}).result()
	return events.all(), err
}
