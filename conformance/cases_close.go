package conformance

import (
	"context"
	"errors"
	"runtime/pprof"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

var closeCases = []testCase{
	{draining, "SubscriptionsCloseWaitsForItsHandler", func(s *scene) {
		checkDrains(s, func(_ *peer, tp *tap) error { return tp.Close(s.ctx) })
	}},
	{draining, "UnsubscribeWaitsForItsHandler", func(s *scene) {
		checkDrains(s, func(_ *peer, tp *tap) error { return tp.Unsubscribe(s.ctx) })
	}},
	{draining, "ClearSubscriptionsWaitsForHandlers", func(s *scene) {
		checkDrains(s, func(c *peer, _ *tap) error { return c.cons.ClearSubscriptions(s.ctx) })
	}},
	{draining, "ConsumersCloseWaitsForHandlers", func(s *scene) {
		checkDrains(s, func(c *peer, _ *tap) error { return c.cons.Close(s.ctx) })
	}},
	{draining, "ConnectionsCloseWaitsForHandlers", func(s *scene) {
		checkDrains(s, func(c *peer, _ *tap) error { return c.conn.Close(s.ctx) })
	}},
	{draining, "CloseWaitsForPendingMessages", func(s *scene) {
		c, other := s.connect(), s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue("a", "b"), Retry: soon})
		held := tp.expect("a", "b")
		closing := s.start("Close", func() error { return c.conn.Close(s.ctx) })
		s.eventually("Health is ErrClosed", true, func() any { return errors.Is(c.conn.Health(), messaging.ErrClosed) })
		letDrainBegin()
		closing.stillWaits()
		s.ok("the Pending message's context", held[0].ctx.Err())
		held[0].ack()
		held[1].requeue()
		closing.succeeds()
		after := other.subscribe(subConfig{Queue: tp.Queue()})
		s.equal("Attempt", after.await("b")[0].Attempt, 2)
		s.equal("the acknowledged message came again", slices.Contains(after.seen(), "a"), false)
	}},
	{draining, "DrainingHandlerMayPublishCallAndReply", func(s *scene) {
		c, other, release := s.connect(), s.connect(), s.gate()
		results, backend := other.subscribe(subConfig{Queue: s.queue("results")}), other.handle(subConfig{Queue: s.queue("backend")}, echo)
		client := c.caller(messaging.RPCConfig{})
		server := c.handle(subConfig{Queue: s.queue("q")}, func(ctx context.Context, d *delivery) (status, error) {
			release.wait()
			if err := errors.Join(c.pub.Publish(ctx, onQueue(results.Queue(), "result")), client.echoes(onQueue(backend.Queue(), "a"))); err != nil {
				return messaging.Drop, err
			}
			return echo(ctx, d)
		})
		call := other.caller(messaging.RPCConfig{}).start(onQueue(server.Queue(), "a"))
		server.expect("a")
		closing := s.start("Close", func() error { return c.conn.Close(s.ctx) })
		letDrainBegin()
		release.open()
		closing.succeeds()
		call.succeeds()
		results.expect("result")
	}},
	{draining, "CloseHandsBackWhatWasNotStarted", checkHandsBack},
	{draining, "CloseFlushesAcknowledgements", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 100)
		queue := c.newQueue(bodies...)
		for _, a := range c.hold(subConfig{Queue: queue, Prefetch: len(bodies)}).expect(bodies...) {
			a.ack()
		}
		c.close()
		s.connect().expectEmpty(queue)
	}},
	{draining, "PublishersCloseFlushesNoConfirm", func(s *scene) {
		checkFlushes(s, func(_ *peer, out sender) error { return out.pub.Close(s.ctx) })
	}},
	{draining, "ConnectionsCloseFlushesNoConfirm", func(s *scene) {
		checkFlushes(s, func(c *peer, _ sender) error { return c.conn.Close(s.ctx) })
	}},
	{draining, "CloseAtItsDeadlineCancelsAndReturns", func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.newQueue("a"), Retry: oneTry}, s.gate().ack)
		a, ctx := tp.one("a"), s.briefly()
		s.start("Close", func() error { return c.conn.Close(ctx) }).fails(context.DeadlineExceeded)
		s.until("the handler's context to end", a.ctx.Done())
		s.connect().subscribe(subConfig{Queue: tp.Queue()}).attempt("a", 1)
	}},
	{draining, "CloseDuringAnOutageReturns", func(s *scene) {
		c := s.connect()
		tp := c.named("me").subscribe(subConfig{Queue: s.queue("q")})
		c.goDown()
		ctx := s.briefly()
		publish := s.start("a waiting Publish", func() error { return c.try(onQueue(tp.Queue(), "a")) })
		_ = s.start("Close", func() error { return c.conn.Close(ctx) }).result() // it may give up on the publish
		publish.fails(messaging.ErrClosed)
		s.until("the subscription to end", tp.Done())
	}},
	{draining, "CloseMayBeRepeatedAndConcurrent", func(s *scene) {
		c := s.connect()
		me, out, client := c.named("me"), c.publisher(pubConfig{Name: s.name("p")}), c.caller(messaging.RPCConfig{})
		tp := me.subscribe(subConfig{Topic: s.topic("a")})
		closers := []func(context.Context) error{tp.Close, me.cons.Close, out.pub.Close, client.rpc.Close, c.conn.Close}
		for range 2 {
			s.startEach("Close", 2*len(closers), func(i int) error { return closers[i%len(closers)](s.ctx) }).succeeds()
		}
	}},
	{draining, "DoneIsClosedAndErrIsNilAfterClose", func(s *scene) {
		c := s.connect()
		first, second := c.subscribe(subConfig{Queue: s.queue("q")}), c.subscribe(subConfig{Queue: s.queue("q")})
		first.close()
		s.equal("which subscriptions are Done", []bool{first.ended(), second.ended()}, []bool{true, false})
		c.close()
		s.equal("the second is Done", second.ended(), true)
		s.ok("Err", errors.Join(first.Err(), second.Err()))
	}},
	{draining, "ClosedConnectionRefusesEverything", func(s *scene) {
		c := s.connect()
		client := c.caller(messaging.RPCConfig{})
		c.close()
		for method, err := range map[string]error{
			"Publisher": errOf(c.conn.Publisher(s.ctx, pubConfig{})),
			"Consumer":  errOf(c.conn.Consumer(s.ctx, identity{})),
			"RPC":       errOf(c.conn.RPC(s.ctx, messaging.RPCConfig{})),
			"Watch":     errOf(c.conn.Watch(s.ctx, messaging.RoleConsumer, s.name("me"), func(bool) {})),
			"Publish":   c.try(onTopic(s.topic("a"), "a")),
			"Subscribe": c.trySubscribe(subConfig{Topic: s.topic("a")}),
			"Call":      client.echoes(onTopic(s.topic("a"), "a")),
			"Declare":   c.admin.Declare(s.ctx, queueOnly(messaging.Queue{Name: s.name("q")})),
		} {
			s.refused(method+" after Close", err, messaging.ErrClosed)
		}
	}},
	{draining, "ClosingAPublisherOrConsumerSparesTheOthers", func(s *scene) {
		c := s.connect()
		out, me, tp := c.publisher(pubConfig{}), c.consumer(identity{}), c.subscribe(subConfig{Queue: s.queue("q")})
		s.ok("Close", errors.Join(out.pub.Close(s.ctx), me.cons.Close(s.ctx)))
		s.refused("Publish after Close", out.try(onQueue(tp.Queue(), "a")), messaging.ErrClosed)
		s.fails("Subscribe after Close", me.trySubscribe(subConfig{Queue: tp.Queue()}), messaging.ErrClosed)
		c.expectNoMore(tp)
	}},
	{draining, "ClearSubscriptionsKeepsTheConsumer", func(s *scene) {
		c := s.connect()
		me, durable := c.named("me"), subConfig{Topic: s.topic("a"), Durable: true}
		first, second := me.subscribe(durable), me.subscribe(subConfig{Topic: s.topic("b")})
		s.ok("ClearSubscriptions", me.cons.ClearSubscriptions(s.ctx))
		s.equal("both subscriptions are Done", first.ended() && second.ended(), true)
		s.fails("a rival's Consumer", s.connect().claimMe(), messaging.ErrNameTaken)
		c.toTopic(s.topic("a"), "a")
		me.subscribe(durable).expect("a")
	}},
	{draining, "HandlerMayCloseItsOwnSubscription", func(s *scene) {
		checkSelfClose(s, nil, "b")
	}},
	{attempts, "ClosingHandlerMayHandItsMessageBack", func(s *scene) {
		checkSelfClose(s, messaging.ErrClosed, "a", "b")
	}},
	{draining, "PublishersCloseWaitsForAPublishUnderWay", func(s *scene) {
		begun, release := s.gate(), s.gate()
		c := s.connectWithMiddleware(messaging.Middleware{Publish: func(_ messaging.Endpoint, next messaging.PublishFunc) messaging.PublishFunc {
			return func(ctx context.Context, msgs ...message) error {
				begun.open()
				release.wait()
				return next(ctx, msgs...)
			}
		}})
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		publish := s.start("Publish", func() error { return c.try(onQueue(tp.Queue(), "a")) })
		s.until("Publish to begin", begun.ctx.Done())
		closing := s.start("Close", func() error { return c.pub.Close(s.ctx) })
		letDrainBegin()
		closing.stillWaits()
		release.open()
		publish.succeeds()
		closing.succeeds()
		tp.expect("a")
	}},
	{draining, "CloseLeavesNoTemporaryQueue", func(s *scene) {
		c, other := s.connect(), s.connect()
		tp := c.hold(subConfig{Topic: s.topic("a"), Retry: never})
		c.toTopic(s.topic("a"), "retried", "dead")
		tp.one("retried").requeue()
		tp.one("dead").drop()
		c.close()
		s.refused("Publish to the temporary queue", other.try(onQueue(tp.Queue(), "a")), messaging.ErrNoRoute)
	}},
	{draining, "CloseLeavesNoGoroutine", func(s *scene) {
		// What starts under a label keeps it. The network and the first
		// connection, which may start a broker's own goroutines, come before.
		s.connect()
		cfg := s.h.Config
		connector, network := s.h.Dial(s.t, cfg)
		pprof.Do(s.ctx, pprof.Labels("conformance", s.id), func(context.Context) {
			c := s.open(s.ctx, cfg, connector, network)
			c.watch(messaging.RoleConsumer, "me")
			tp := c.named("me").handle(subConfig{Topic: s.topic("a"), Concurrency: 4, AckTimeout: s.patience}, echo)
			c.bounce()
			s.ok("Call", c.caller(messaging.RPCConfig{Name: s.name("p")}).echoes(onQueue(tp.Queue(), "a")))
			c.close()
		})
		s.eventually("the goroutines left", "", func() any { return goroutinesLabelled(s.id) })
	}},
}

// checkDrains wants stop to wait for a running handler, whose context stays
// live and whose acknowledgement counts.
func checkDrains(s *scene, stop func(*peer, *tap) error) {
	s.t.Helper()
	c, other, release := s.connect(), s.connect(), s.gate()
	tp := c.handle(subConfig{Queue: c.newQueue("a"), Prefetch: 1}, release.ack)
	a := tp.one("a")
	stopping := s.start("closing", func() error { return stop(c, tp) })
	letDrainBegin()
	stopping.stillWaits()
	s.ok("the running handler's context", a.ctx.Err())
	release.open()
	stopping.succeeds()
	other.expectEmpty(tp.Queue())
}

// checkSelfClose has the handler of "a" close its own subscription and return
// result. It wants the rest to be left in the queue, as first attempts.
func checkSelfClose(s *scene, result error, rest ...string) {
	s.t.Helper()
	c, subscribed := s.connect(), s.gate()
	var self atomic.Pointer[tap]
	tp := c.handle(subConfig{Queue: c.newQueue("a", "b"), Retry: oneTry}, func(ctx context.Context, _ *delivery) (status, error) {
		if subscribed.wait(); self.Load() == nil {
			return messaging.Ack, nil // Subscribe failed
		}
		return messaging.Ack, errors.Join(self.Load().Close(ctx), result)
	})
	self.Store(tp)
	subscribed.open()
	s.until("the subscription to end", tp.Done())
	s.equal("what the subscription handled", tp.seen(), []string{"a"})
	after := c.subscribe(subConfig{Queue: tp.Queue()})
	for _, a := range after.expectAnyOrder(rest...) {
		s.equal("Attempt", a.Attempt, 1)
	}
	c.expectNoMore(after)
}

// letDrainBegin gives a Close that has been started time to stop intake, which
// nothing shows. No verdict on a good transport depends on its being enough.
func letDrainBegin() { time.Sleep(brief) }

// closeWhileHandling subscribes, and closes the subscription while its handler
// is busy with the first message.
func (p *peer) closeWhileHandling(cfg subConfig, first string) *tap {
	p.s.t.Helper()
	release := p.s.gate()
	tp := p.handle(cfg, release.ack)
	tp.expect(first)
	closing := tp.startClose()
	letDrainBegin()
	release.open()
	closing.succeeds()
	return tp
}

// checkHandsBack closes a subscription that has received more than it has
// started. Each message must be handled once, as a first attempt.
func checkHandsBack(s *scene) {
	c, bodies := s.connect(), numbered("m", 10)
	cfg := subConfig{Queue: c.newQueue(bodies...)}
	tp := c.closeWhileHandling(cfg, bodies[0])
	after := c.subscribe(cfg)
	for _, a := range after.expectAnyOrder(bodies[len(tp.seen()):]...) {
		s.equal("Attempt", a.Attempt, 1)
	}
	c.expectNoMore(after)
}

func checkFlushes(s *scene, stop func(*peer, sender) error) {
	s.t.Helper()
	c, bodies := s.connect(), numbered("m", 300)
	queue, hasty := c.newQueue(), c.publisher(pubConfig{NoConfirm: true})
	for _, body := range bodies {
		hasty.toQueue(queue, body)
	}
	s.ok("Close", stop(c, hasty))
	c.crash()
	s.connect().subscribe(subConfig{Queue: queue}).expect(bodies...)
}

func (tp *tap) ended() bool {
	select {
	case <-tp.Done():
		return true
	default:
		return false
	}
}

// goroutinesLabelled returns the stacks of the goroutines with this label.
func goroutinesLabelled(value string) string {
	var profile, found strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder takes every write
	for stack := range strings.SplitSeq(profile.String(), "\n\n") {
		if strings.Contains(stack, value) {
			found.WriteString(stack)
		}
	}
	return found.String()
}
