package conformance

import "github.com/ferrymq/ferry/messaging"

var exchangeCases = []testCase{
	{atLeastOnce, "DirectExchangeMatchesTheWholeKey", withExchanges(func(s *scene) {
		checkRouting(s, "direct", "a.*", hits{"a.*"}, misses{"a.b", "A.*", "a/*", ""})
	})},
	{atLeastOnce, "ExchangeIsDirectByDefault", withExchanges(func(s *scene) {
		checkRouting(s, "", "#", hits{"#"}, misses{"a"})
	})},
	{atLeastOnce, "TopicExchangeStarIsOneWord", withExchanges(func(s *scene) {
		checkRouting(s, "topic", "a.*.c", hits{"a.b.c", "a..c", "a.x/y.c"}, misses{"a.c", "a.b.b.c", "a/b/c"})
	})},
	{atLeastOnce, "TopicExchangeHashIsAnyWordsAnywhere", withExchanges(func(s *scene) {
		checkRouting(s, "topic", "#.b.#.d", hits{"b.d", "a.b.c.c.d", "b.b.d.d"}, misses{"b", "d.b", "b.d.e", ""})
	})},
	{atLeastOnce, "FanoutExchangeCopiesToEveryQueue", withExchanges(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: "fanout"}
		first, second := c.bound("q1", x, messaging.Binding{RoutingKey: "ignored"}), c.bound("q2", x, messaging.Binding{})
		c.send(onExchange(x.Name, "any", "a"), onExchange(x.Name, "", "b"))
		first.expect("a", "b")
		second.expect("a", "b")
	})},
	{atLeastOnce, "HeadersExchangeMatchesAll", withExchanges(func(s *scene) { checkHeadersMatch(s, "all", "both") })},
	{atLeastOnce, "HeadersExchangeMatchesAny", withExchanges(func(s *scene) { checkHeadersMatch(s, "any", "one", "both") })},
	{atLeastOnce, "OverlappingBindingsGiveOneCopy", withExchanges(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: "topic"}
		tp := c.bound("q", x, messaging.Binding{RoutingKey: "a.*"}, messaging.Binding{RoutingKey: "#"})
		c.send(onExchange(x.Name, "a.b", "a"))
		tp.expect("a")
		c.expectNoMore(tp)
	})},
	{atLeastOnce, "ExchangeRoutesOnToAnExchange", withExchanges(func(s *scene) {
		c := s.connect()
		outer := messaging.Exchange{Name: s.exchange("outer"), Type: "topic"}
		inner := messaging.Exchange{Name: s.exchange("inner"), Internal: true}
		tp := c.bound("q", inner, messaging.Binding{RoutingKey: "a.b"}, messaging.Binding{RoutingKey: "z.b"})
		c.declare(topology{
			Exchanges: []messaging.Exchange{outer},
			Bindings:  []messaging.Binding{{Exchange: outer.Name, ToExchange: inner.Name, RoutingKey: "a.*"}},
		})
		c.send(onExchange(outer.Name, "z.b", "fails the outer"), onExchange(outer.Name, "a.z", "fails the inner"), onExchange(outer.Name, "a.b", "a"))
		s.equal("Exchange", tp.one("a").Exchange, outer.Name)
	})},
	{atLeastOnce, "CycleOfExchangesGivesOneCopy", withExchanges(func(s *scene) {
		c := s.connect()
		x, y := messaging.Exchange{Name: s.exchange("x"), Type: "fanout"}, messaging.Exchange{Name: s.exchange("y"), Type: "fanout"}
		tp := c.bound("q", y, messaging.Binding{})
		c.declare(topology{
			Exchanges: []messaging.Exchange{x},
			Bindings:  []messaging.Binding{{Exchange: x.Name, ToExchange: y.Name}, {Exchange: y.Name, ToExchange: x.Name}},
		})
		c.send(onExchange(x.Name, "", "a"))
		tp.expect("a")
		c.expectNoMore(tp)
	})},
	{atLeastOnce, "UnnamedQueueIsNamedByTheBroker", withExchanges(func(s *scene) {
		c, x := s.connect(), s.exchange("x")
		first, second := c.subscribe(unnamedQueueOn(x)), c.subscribe(unnamedQueueOn(x))
		if first.Queue() == "" || first.Queue() == second.Queue() {
			s.fatalf("the queues are named %q and %q; want two names", first.Queue(), second.Queue())
		}
		c.send(onExchange(x, "", "a"))
		first.expect("a")
		second.expect("a")
	})},
	{confirmed, "OnlyMandatoryMindsAnExchangeWithNoMatch", withExchanges(withMandatory(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x")}
		tp := c.bound("q", x, messaging.Binding{RoutingKey: "k"})
		c.send(onExchange(x.Name, "other", "unrouted"))
		batch := []message{onExchange(x.Name, "other", "unrouted"), onExchange(x.Name, "k", "a")}
		c.publisher(pubConfig{Mandatory: true}).expectBatch(batch, messaging.ErrNoRoute, nil)
		tp.expect("a")
	}))},
	{isolated, "InternalExchangeRefusesAPublisher", withExchanges(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: "fanout", Internal: true}
		tp := c.bound("q", x, messaging.Binding{})
		s.equal("Publish to an internal exchange fails", c.try(onExchange(x.Name, "", "a")) != nil, true)
		c.expectNoMore(tp)
	})},
	{durability, "UnbindRemovesOneBinding", withExchanges(withAdmin(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x")}
		tp := c.bound("q", x, messaging.Binding{RoutingKey: "gone"}, messaging.Binding{RoutingKey: "kept"})
		for range 2 {
			s.ok("Unbind", c.admin.Unbind(s.ctx, messaging.Binding{Exchange: x.Name, Queue: tp.Queue(), RoutingKey: "gone"}))
		}
		c.send(onExchange(x.Name, "gone", "gone"), onExchange(x.Name, "kept", "kept"))
		tp.expect("kept")
	}))},
	{durability, "DeleteExchangeTakesItsBindings", withExchanges(withAdmin(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: "fanout"}
		tp := c.bound("q", x, messaging.Binding{})
		for range 2 {
			s.ok("DeleteExchange", c.admin.DeleteExchange(s.ctx, x.Name))
		}
		s.refused("Publish to the deleted exchange", c.try(onExchange(x.Name, "", "a")), messaging.ErrNoRoute)
		c.declare(exchangeOnly(x))
		c.send(onExchange(x.Name, "", "b"))
		c.expectNoMore(tp)
	}))},
	{refusing, "BrokersOwnExchangeNamesAreRefused", withExchanges(func(s *scene) {
		own := topology{Exchanges: []messaging.Exchange{{Name: "amq." + s.name("x")}}}
		s.fails("Declare", s.connect().admin.Declare(s.ctx, own), messaging.ErrInvalid)
	})},
	{durability, "AutoDeleteExchangeGoesWithItsLastBinding", withExchanges(withAdmin(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), AutoDelete: true}
		tp := c.bound("q", x, messaging.Binding{RoutingKey: "k"})
		s.ok("Unbind", c.admin.Unbind(s.ctx, messaging.Binding{Exchange: x.Name, Queue: tp.Queue(), RoutingKey: "k"}))
		s.fails("a passive Declare", c.admin.Declare(s.ctx, exchangeOnly(messaging.Exchange{Name: x.Name, Passive: true})), messaging.ErrNotFound)
	}))},
	{refusing, "PassiveExchangeOnlyChecks", withExchanges(func(s *scene) {
		c, passive := s.connect(), exchangeOnly(messaging.Exchange{Name: s.exchange("x"), Passive: true})
		s.fails("a passive Declare", c.admin.Declare(s.ctx, passive), messaging.ErrNotFound)
		c.declare(exchangeOnly(messaging.Exchange{Name: s.exchange("x"), Type: "fanout", Transient: true}))
		c.declare(passive)
	})},
	{refusing, "ExchangeMismatchNamesTheExchange", withExchanges(func(s *scene) {
		c, name := s.connect(), s.exchange("x")
		c.declare(exchangeOnly(messaging.Exchange{Name: name, Type: "fanout"}))
		err := c.admin.Declare(s.ctx, exchangeOnly(messaging.Exchange{Name: name, Type: "topic"}))
		s.fails("Declare with another type", err, messaging.ErrInvalid)
		s.mentions("the error", err.Error(), name)
		s.mentions("the error", err.Error(), "type")
	})},
	{refusing, "BindingNeedsBothOfItsEnds", withExchanges(func(s *scene) {
		c, x := s.connect(), s.exchange("x")
		c.declare(exchangeOnly(messaging.Exchange{Name: x}))
		for what, b := range map[string]messaging.Binding{
			"exchange": {Exchange: s.name("missing"), Queue: c.newQueue()},
			"queue":    {Exchange: x, Queue: s.name("missing")},
		} {
			s.fails("binding a missing "+what, c.admin.Declare(s.ctx, topology{Bindings: []messaging.Binding{b}}), messaging.ErrNotFound)
		}
	})},
}

func exchangeOnly(x messaging.Exchange) topology { return topology{Exchanges: []messaging.Exchange{x}} }

// boundQueue describes a queue with these bindings to x.
func boundQueue(queue string, x messaging.Exchange, bindings ...messaging.Binding) topology {
	t := topology{Exchanges: []messaging.Exchange{x}, Queues: []messaging.Queue{{Name: queue}}}
	for _, b := range bindings {
		b.Exchange, b.Queue = x.Name, queue
		t.Bindings = append(t.Bindings, b)
	}
	return t
}

// bound subscribes to a new queue with these bindings to x, which are declared
// once and not restored.
func (p *peer) bound(label string, x messaging.Exchange, bindings ...messaging.Binding) *tap {
	p.s.t.Helper()
	queue := p.s.queue(label)
	p.declare(boundQueue(queue, x, bindings...))
	return p.subscribe(subConfig{Queue: queue})
}

func unnamedQueueOn(exchange string) subConfig {
	return subConfig{Topology: boundQueue("", messaging.Exchange{Name: exchange, Type: "fanout"}, messaging.Binding{})}
}

func checkRouting(s *scene, exchangeType, bindingKey string, yes hits, no misses) {
	s.t.Helper()
	c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: exchangeType}
	tp := c.bound("q", x, messaging.Binding{RoutingKey: bindingKey})
	for _, key := range append(no, yes...) {
		c.send(onExchange(x.Name, key, key))
	}
	for _, a := range tp.expect(yes...) {
		s.equal("RoutingKey", a.RoutingKey, a.body)
	}
}

func checkHeadersMatch(s *scene, match string, want ...string) {
	s.t.Helper()
	c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: "headers"}
	tp := c.bound("q", x, messaging.Binding{Arguments: map[string]any{"x-match": match, "a": "1", "b": "2"}})
	c.send(
		message{Exchange: x.Name, Body: []byte("none")},
		message{Exchange: x.Name, Body: []byte("wrong"), Headers: map[string]string{"a": "2", "b": "1"}},
		message{Exchange: x.Name, Body: []byte("one"), Headers: map[string]string{"a": "1"}},
		message{Exchange: x.Name, Body: []byte("both"), Headers: map[string]string{"a": "1", "b": "2", "c": "3"}},
	)
	tp.expect(want...)
}
