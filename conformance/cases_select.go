package conformance

import (
	"context"
	"slices"
	"strings"

	"github.com/ferrymq/ferry/messaging"
)

var selectCases = []testCase{
	{atLeastOnce, "PublishRightAfterSubscribeArrives", func(s *scene) {
		c, publisher := s.connect(), s.connect()
		for _, level := range numbered("t", 4) {
			tp := c.subscribe(subConfig{Topic: s.topic(level)})
			publisher.toTopic(s.topic(level), level)
			tp.expect(level)
		}
	}},
	{atLeastOnce, "EarlierPublishDoesNotArrive", func(s *scene) {
		c := s.connect()
		c.toTopic(s.topic("a"), "early")
		c.expectNoMore(c.subscribe(subConfig{Topic: s.topic("a")}))
	}},
	{atLeastOnce, "BacklogFarBeyondThePrefetchArrives", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 1000)
		c.subscribe(subConfig{Queue: c.newQueue(bodies...)}).expectAnyOrder(bodies...)
	}},
	{atLeastOnce, "SubscribeByFromAndTopic", func(s *scene) {
		checkForm(s, subConfig{From: s.name("ann"), Topic: s.topic("a")}, "ann a")
	}},
	{atLeastOnce, "SubscribeByTopic", func(s *scene) {
		checkForm(s, subConfig{Topic: s.topic("a")}, "ann a", "bob a", " a")
	}},
	{atLeastOnce, "SubscribeByFrom", func(s *scene) {
		checkForm(s, subConfig{From: s.name("ann")}, "ann a", "ann b/c")
	}},
	{atLeastOnce, "SubscribeByPattern", func(s *scene) {
		checkForm(s, subConfig{Topic: s.topic("+/c")}, "ann b/c", "bob b/c", " b/c")
	}},
	{atLeastOnce, "SubscribeByFromAndPattern", func(s *scene) {
		checkForm(s, subConfig{From: s.name("bob"), Topic: s.topic("b/#")}, "bob b/c")
	}},
	{atLeastOnce, "QueueIsBoundToItsTopic", func(s *scene) {
		checkForm(s, subConfig{Queue: s.queue("q"), Topic: s.topic("a")}, "ann a", "bob a", " a")
	}},
	{atLeastOnce, "QueueIsBoundToItsFrom", func(s *scene) {
		checkForm(s, subConfig{Queue: s.queue("q"), From: s.name("bob")}, "bob a", "bob b/c")
	}},
	{atLeastOnce, "QueueAloneHearsNoTopic", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		c.toTopic(tp.Queue(), "same name")
		c.expectNoMore(tp)
	}},
	{atLeastOnce, "QueueMessageReachesNoTopicSubscription", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		byTopic, byFrom := c.subscribe(subConfig{Topic: queue}), c.subscribe(subConfig{From: s.name("p")})
		c.publisher(pubConfig{Name: s.name("p")}).toQueue(queue, "a")
		c.expectNoMore(byTopic, byFrom)
	}},
	{atLeastOnce, "SelectorsOnOneQueueAddUpWithoutMixing", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.subscribe(subConfig{Queue: queue, From: s.name("ann"), Topic: s.topic("a")}).close()
		checkForm(s, subConfig{Queue: queue, From: s.name("bob"), Topic: s.topic("b/c")}, "ann a", "bob b/c")
	}},
	{atLeastOnce, "OverlappingSelectorsOnOneQueueGiveOneCopy", func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		c.subscribe(subConfig{Queue: queue, Topic: s.topic("+")}).close()
		c.subscribe(subConfig{Queue: queue, Topic: s.topic("a"), From: s.name("ann")}).close()
		checkForm(s, subConfig{Queue: queue, Topic: s.topic("a")}, "ann a", "bob a", " a")
	}},
	{atLeastOnce, "FromIsMatchedWhole", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{From: s.name("p.*")})
		for _, name := range []string{"p.q", "P.*", "p/*", "p.*x", "p.*"} {
			c.publisher(pubConfig{Name: s.name(name)}).toTopic(s.topic("a"), name)
		}
		tp.expect("p.*")
	}},
	{atLeastOnce, "PlainTopicIsMatchedWhole", func(s *scene) {
		checkPattern(s, "a/b", hits{"a/b"}, misses{"a", "a/b/c", "a/bc", "x/a/b"})
	}},
	{atLeastOnce, "TopicsAreCaseSensitive", func(s *scene) {
		checkPattern(s, "Über/b", hits{"Über/b"}, misses{"über/b", "Über/B"})
	}},
	{atLeastOnce, "PlusIsExactlyOneLevel", func(s *scene) {
		checkPattern(s, "a/+/c", hits{"a/b/c", "a/c/c", "a/世 界/c"}, misses{"a/c", "a/b/b/c", "a/b/c/d", "a/b"})
	}},
	{atLeastOnce, "FinalPlusNeedsItsLevel", func(s *scene) {
		checkPattern(s, "+/+", hits{"a/b"}, misses{"a", "a/b/c"})
	}},
	{atLeastOnce, "HashIsZeroOrMoreLevels", func(s *scene) {
		checkPattern(s, "a/#", hits{"a", "a/b", "a/b/c/d"}, misses{"ab", "b/a"})
	}},
	{atLeastOnce, "PlusAndHashCombine", func(s *scene) {
		checkPattern(s, "+/b/#", hits{"a/b", "b/b/c/d"}, misses{"b", "a/a/b", "a/c"})
	}},
	{atLeastOnce, "WildcardMayBeTheFirstLevel", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Topic: "+/" + s.id})
		c.send(onTopic(s.id, "no level"), onTopic("a/b/"+s.id, "two"), onTopic("a/"+s.id, "one"), onTopic("/"+s.id, "empty"))
		tp.expect("one", "empty")
	}},
	{atLeastOnce, "EmptyLevelIsALevel", func(s *scene) {
		checkPattern(s, "a//c/", hits{"a//c/"}, misses{"a/c/", "a//c", "a/b/c/", "a///c/"})
	}},
	{atLeastOnce, "PlusMatchesAnEmptyLevel", func(s *scene) {
		checkPattern(s, "a/+/+", hits{"a//c", "a/b/", "a//"}, misses{"a/", "a///"})
	}},
	{atLeastOnce, "DotIsNoSeparator", func(s *scene) {
		checkPattern(s, "+/c", hits{"a.b/c", "./c", "v1.2.3/c"}, misses{"a/b/c", "a.c", "a/b.c"})
	}},
	{atLeastOnce, "DotInAPatternIsOnlyADot", func(s *scene) {
		checkPattern(s, "a.b/#", hits{"a.b", "a.b/c.d"}, misses{"a/b", "axb", "a.b.c"})
	}},
	{atLeastOnce, "StarIsRefusedWithTheRightSpelling", func(s *scene) {
		err := s.connect().trySubscribe(subConfig{Topic: s.topic("*/b")})
		s.fails("a pattern with *", err, messaging.ErrInvalid)
		s.mentions("the error", err.Error(), "+")
	}},
	{atLeastOnce, "WildcardMustBeAWholeLevel", func(s *scene) {
		c := s.connect()
		for _, pattern := range []string{"a+", "+a/b", "a#", "a.#", "#/b", "#/#", "a*"} {
			s.fails("the pattern "+pattern, c.trySubscribe(subConfig{Topic: s.topic(pattern)}), messaging.ErrInvalid)
		}
	}},
	{atLeastOnce, "SetupContextDoesNotBoundWhatItReturns", func(s *scene) {
		c, setup, queue := s.connect(), s.gate(), s.queue("q")
		pub, err := c.conn.Publisher(setup.ctx, pubConfig{Name: s.name("p")})
		s.ok("Publisher", err)
		cons, err := c.conn.Consumer(setup.ctx, identity{Name: s.name("c")})
		s.ok("Consumer", err)
		handled := newFeed[error]()
		_, err = cons.Subscribe(setup.ctx, subConfig{Queue: queue}, func(ctx context.Context, _ *delivery) (status, error) {
			handled.add(ctx.Err())
			return messaging.Ack, nil
		})
		s.ok("Subscribe", err)
		setup.open()
		s.ok("Publish", pub.Publish(s.ctx, onQueue(queue, "a")))
		s.ok("the handler's context", take(s, handled, "the message"))
	}},
	{atLeastOnce, "ExistingConsumesSomeoneElsesQueue", func(s *scene) {
		queue := s.connect().newQueue("a", "b")
		s.connect().subscribe(subConfig{Queue: queue, Existing: true}).expect("a", "b")
	}},
	{atLeastOnce, "ExistingCreatesNothing", func(s *scene) {
		c, queue := s.connect(), s.queue("missing")
		s.fails("Subscribe", c.trySubscribe(subConfig{Queue: queue, Existing: true}), messaging.ErrNotFound)
		s.refused("Publish", c.try(onQueue(queue, "a")), messaging.ErrNoRoute)
	}},
}

// soloCases would route the messages that other cases need to go unrouted.
var soloCases = []testCase{
	{atLeastOnce, "HashAloneIsEveryTopic", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Topic: "#"})
		topics := []string{s.id, s.topic("a/b"), "/" + s.id}
		for _, topic := range topics {
			c.toTopic(topic, topic)
		}
		tp.await(topics...)
	}},
}

// checkForm publishes two topics from ann, bob and a nameless publisher. It
// wants the subscription to get these, each spelled "publisher topic".
func checkForm(s *scene, cfg subConfig, want ...string) {
	s.t.Helper()
	c := s.connect()
	tp := c.subscribe(cfg)
	names := map[string]string{"ann": s.name("ann"), "bob": s.name("bob")}
	for _, who := range []string{"ann", "bob", ""} {
		out := c.publisher(pubConfig{Name: names[who]})
		out.send(onTopic(s.topic("a"), who+" a"), onTopic(s.topic("b/c"), who+" b/c"))
	}
	for _, a := range tp.expect(want...) {
		who, _, _ := strings.Cut(a.body, " ")
		s.equal("From", a.From, names[who])
	}
	c.expectNoMore(tp)
}

// The topics that a pattern does and does not match.
type (
	hits   []string
	misses []string
)

func checkPattern(s *scene, pattern string, yes hits, no misses) {
	s.t.Helper()
	c := s.connect()
	tp := c.subscribe(subConfig{Topic: s.topic(pattern)})
	var batch []message
	for _, levels := range slices.Concat([]string(no), yes) {
		batch = append(batch, onTopic(s.topic(levels), levels))
	}
	c.send(batch...)
	for _, a := range tp.expect(yes...) {
		s.equal("Topic", a.Topic, s.topic(a.body))
	}
}
