package conformance

import (
	"errors"

	"github.com/ferrymq/ferry/messaging"
)

var nameCases = []testCase{
	{uniqueNames, "SecondConsumerIsRefusedAndDisturbsNothing", func(s *scene) {
		first, second := s.connect(), s.connect()
		mine, theirs := first.named("me").subscribe(subConfig{Topic: s.topic("a")}), second.subscribe(subConfig{Topic: s.topic("a")})
		for range 2 {
			err := second.claimMe()
			s.fails("a second Consumer", err, messaging.ErrNameTaken)
			s.mentions("the error", err.Error(), s.name("me"))
		}
		second.toTopic(s.topic("a"), "a")
		mine.expect("a")
		theirs.expect("a")
		first.expectNoEvent(messaging.EventDisconnected)
		second.expectNoEvent(messaging.EventDisconnected)
	}},
	{uniqueNames, "NameIsUniqueWithinAConnectionToo", func(s *scene) {
		c := s.connect()
		c.named("me")
		s.fails("a second Consumer", c.claimMe(), messaging.ErrNameTaken)
		s.fails("a Consumer elsewhere", s.connect().claimMe(), messaging.ErrNameTaken)
	}},
	{uniqueNames, "OneOfConcurrentClaimsWins", func(s *scene) {
		rivals, winners := []*peer{s.connect(), s.connect(), s.connect()}, newFeed[int]()
		s.startEach("Consumer", len(rivals), func(i int) error {
			err := rivals[i].claimMe()
			if err == nil {
				winners.add(i)
			} else if !errors.Is(err, messaging.ErrNameTaken) {
				return err
			}
			return nil
		}).succeeds()
		s.equal("the claims that succeeded", len(winners.all()), 1)
	}},
	{uniqueNames, "ConsumersCloseFreesItsName", func(s *scene) {
		c, other := s.connect(), s.connect()
		s.ok("Close", c.named("me").cons.Close(s.ctx))
		s.ok("Close", other.named("me").cons.Close(s.ctx))
		c.named("me")
	}},
	{uniqueNames, "ConnectionsCloseFreesItsNames", func(s *scene) {
		c, other := s.connect(), s.connect()
		c.named("me")
		c.close()
		other.named("me")
	}},
	{uniqueNames, "CrashFreesTheNameInTheEnd", func(s *scene) {
		c := s.connect()
		c.named("me")
		c.crash()
		s.connect().takeOver("me")
	}},
	{uniqueNames, "ReconnectingConsumerKeepsItsName", func(s *scene) {
		c, rival := s.connect(), s.connect()
		tp := c.named("me").subscribe(subConfig{Topic: s.topic("a")})
		c.bounce()
		c.expectNoMore(tp)
		s.fails("a rival's Consumer", rival.claimMe(), messaging.ErrNameTaken)
	}},
	{uniqueNames, "NameTakenDuringAnOutageStaysWithItsTaker", func(s *scene) {
		c, rival, cfg := s.connect(), s.connect(), subConfig{Topic: s.topic("a")}
		ousted, bystander := c.named("me").subscribe(cfg), c.subscribe(cfg)
		c.goDown()
		taker := rival.takeOver("me").subscribe(cfg)
		c.network.Restore()
		s.eventually("an event says that the name is taken", true, func() any { return c.reported(messaging.ErrNameTaken) })
		bodies := numbered("m", 10)
		rival.toTopic(s.topic("a"), bodies...)
		taker.expect(bodies...)
		bystander.expect(bodies...)
		s.equal("what the ousted consumer handled", ousted.seen(), []string{})
	}},
	{uniqueNames, "NamesAreCaseSensitive", func(s *scene) {
		s.connect().named("me")
		s.connect().named("Me")
	}},
	{uniqueNames, "PublishersMayShareAName", func(s *scene) {
		c, cfg := s.connect(), pubConfig{Name: s.name("p")}
		tp := c.subscribe(subConfig{From: cfg.Name})
		for _, out := range []sender{c.publisher(cfg), c.publisher(cfg), s.connect().publisher(cfg)} {
			out.toTopic(s.topic("a"), "a")
			tp.expect("a")
		}
	}},
	{uniqueNames, "PublisherAndConsumerMayHaveOneName", func(s *scene) {
		c, other := s.connect(), s.connect()
		c.publisher(pubConfig{Name: s.name("me")})
		other.named("me")
		other.publisher(pubConfig{Name: s.name("me")})
	}},

	{presence, "ConsumerComesAndGoes", func(s *scene) {
		c, w := s.connect(), s.connect().watch(messaging.RoleConsumer, "me")
		w.expectPresent(false)
		for range 2 {
			me := c.named("me")
			w.expectChange(true)
			s.ok("Close", me.cons.Close(s.ctx))
			w.expectChange(false)
		}
	}},
	{presence, "ProducerComesAndGoes", func(s *scene) {
		c, w := s.connect(), s.connect().watch(messaging.RoleProducer, "me")
		w.expectPresent(false)
		out := c.publisher(pubConfig{Name: s.name("me")})
		w.expectChange(true)
		s.ok("Close", out.pub.Close(s.ctx))
		w.expectChange(false)
	}},
	{presence, "PresentStateComesFirst", func(s *scene) {
		c := s.connect()
		c.named("me")
		c.publisher(pubConfig{Name: s.name("p")})
		for _, watcher := range []*peer{c, s.connect()} {
			watcher.watch(messaging.RoleConsumer, "me").expectPresent(true)
			watcher.watch(messaging.RoleProducer, "p").expectPresent(true)
		}
	}},
	{presence, "RolesAreSeparate", func(s *scene) {
		c := s.connect()
		c.named("me")
		c.publisher(pubConfig{Name: s.name("p")})
		c.watch(messaging.RoleProducer, "me").expectPresent(false)
		c.watch(messaging.RoleConsumer, "p").expectPresent(false)
	}},
	{presence, "CrashIsReported", func(s *scene) {
		c, lost := s.connect(), s.connect()
		lost.named("me")
		lost.publisher(pubConfig{Name: s.name("me")})
		consumer, producer := c.watch(messaging.RoleConsumer, "me"), c.watch(messaging.RoleProducer, "me")
		consumer.expectPresent(true)
		producer.expectPresent(true)
		lost.crash()
		consumer.expectChange(false)
		producer.expectChange(false)
	}},
	{presence, "NameIsOnlineWhileAnyPublisherHoldsIt", func(s *scene) {
		c, cfg := s.connect(), pubConfig{Name: s.name("p")}
		holders := []sender{c.publisher(cfg), s.connect().publisher(cfg), c.publisher(cfg)}
		for _, holder := range holders {
			c.watch(messaging.RoleProducer, "p").expectPresent(true)
			s.ok("Close", holder.pub.Close(s.ctx))
		}
		c.watch(messaging.RoleProducer, "p").await(false)
	}},
	{presence, "RPCClientHoldsItsNameAsAProducer", func(s *scene) {
		c := s.connect()
		client := c.caller(messaging.RPCConfig{Name: s.name("p")})
		w := c.watch(messaging.RoleProducer, "p")
		w.expectPresent(true)
		s.ok("Close", client.rpc.Close(s.ctx))
		w.expectChange(false)
	}},
	{presence, "StopEndsOneWatchAlone", func(s *scene) {
		c := s.connect()
		stopped, running := c.watch(messaging.RoleConsumer, "me"), c.watch(messaging.RoleConsumer, "me")
		stopped.expectPresent(false)
		running.expectPresent(false)
		stopped.stop()
		stopped.stop()
		me := c.named("me")
		running.expectChange(true)
		s.ok("Close", me.cons.Close(s.ctx))
		running.expectChange(false)
		s.equal("what the stopped watch reported", stopped.states.all(), []bool{false})
	}},
	{presence, "WatchCatchesUpAfterAnOutage", func(s *scene) {
		c, other := s.connect(), s.connect()
		w := c.watch(messaging.RoleConsumer, "me")
		w.expectPresent(false)
		c.bounce()
		c.goDown()
		me := other.named("me")
		c.comeBack()
		w.expectChange(true)
		s.ok("Close", me.cons.Close(s.ctx))
		w.expectChange(false)
	}},
	{presence, "NamesAreOnlineAgainAfterAnOutage", func(s *scene) {
		c, shaky := s.connect(), s.connect()
		shaky.named("me")
		shaky.publisher(pubConfig{Name: s.name("me")})
		consumer, producer := c.watch(messaging.RoleConsumer, "me"), c.watch(messaging.RoleProducer, "me")
		shaky.goDown()
		consumer.await(false)
		producer.await(false)
		shaky.comeBack()
		consumer.expectChange(true)
		producer.expectChange(true)
	}},
}

// named returns a consumer with one of the case's names.
func (p *peer) named(label string) receiver {
	p.s.t.Helper()
	return p.consumer(identity{Name: p.s.name(label)})
}

// claimMe is named("me") for a claim that may fail.
func (p *peer) claimMe() error {
	return errOf(p.conn.Consumer(p.s.ctx, identity{Name: p.s.name("me")}))
}

// takeOver is named for a name whose holder the broker has yet to miss.
func (p *peer) takeOver(label string) receiver {
	p.s.t.Helper()
	r := receiver{s: p.s}
	p.s.eventually("claiming a lost consumer's name", nil, func() any {
		var err error
		if r.cons, err = p.conn.Consumer(p.s.ctx, identity{Name: p.s.name(label)}); err != nil {
			p.s.fails("claiming a lost consumer's name", err, messaging.ErrNameTaken)
		}
		return err
	})
	return r
}

// reported says whether any event so far has had this error.
func (p *peer) reported(want error) bool {
	for _, e := range p.events.all() {
		if errors.Is(e.Err, want) {
			return true
		}
	}
	return false
}

// A watch is what Connection.Watch has reported of one name.
type watch struct {
	s      *scene
	states *feed[bool]
	stop   func()
}

func (p *peer) watch(role messaging.Role, label string) watch {
	p.s.t.Helper()
	states := newFeed[bool]()
	stop, err := p.conn.Watch(p.s.ctx, role, p.s.name(label), states.add)
	p.s.ok("Watch", err)
	return watch{p.s, states, stop}
}

func (w watch) expectPresent(online bool) {
	w.s.t.Helper()
	w.s.equal("whether the name is online at first", take(w.s, w.states, "the present state"), online)
}

func (w watch) expectChange(online bool) {
	w.s.t.Helper()
	w.s.equal("whether the name is online next", take(w.s, w.states, "a change of presence"), online)
}

// await passes over the other state, if that comes first.
func (w watch) await(online bool) {
	w.s.t.Helper()
	if take(w.s, w.states, "a report of presence") != online {
		w.expectChange(online)
	}
}
