package conformance

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/ferrymq/ferry/messaging"
)

var sharingCases = []testCase{
	{sharing, "GroupMembersShareTheMessages", func(s *scene) { checkShared(s, subConfig{Topic: s.topic("a"), Group: "g"}) }},
	{sharing, "QueueConsumersShareTheMessages", func(s *scene) { checkShared(s, subConfig{Topic: s.topic("a"), Queue: s.queue("q")}) }},
	{sharing, "GroupHandlesEachMessageOnce", func(s *scene) {
		c, bodies, all := s.connect(), numbered("m", 100), s.newTap()
		var members []*tap
		for _, name := range []string{"ann", "bob", "cy"} {
			member := c.consumer(identity{Name: s.name(name)})
			members = append(members, member.handle(subConfig{Topic: s.topic("a"), Group: "g"}, func(ctx context.Context, d *delivery) (status, error) {
				all.record(ctx, d)
				return messaging.Ack, nil
			}))
		}
		c.toTopic(s.topic("a"), bodies...)
		all.expectAnyOrder(bodies...)
		for _, member := range members {
			member.close()
		}
		s.equal("the number of deliveries", len(all.seen()), len(bodies))
		c.expectEmpty(members[0].Queue())
	}},
	{sharing, "EachOtherSubscriptionGetsItsOwnCopy", func(s *scene) {
		c, other, topic := s.connect(), s.connect(), s.topic("a")
		taps := []*tap{
			c.subscribe(subConfig{Topic: topic}),
			other.subscribe(subConfig{Topic: topic}),
			c.consumer(identity{Name: s.name("ann")}).subscribe(subConfig{Topic: topic}),
			c.consumer(identity{Name: s.name("bob")}).subscribe(subConfig{Topic: topic}),
			c.subscribe(subConfig{Topic: topic, Group: "g1"}),
			c.subscribe(subConfig{Topic: topic, Group: "g2"}),
			c.subscribe(subConfig{Topic: topic, Queue: s.queue("q")}),
		}
		c.toTopic(topic, "a", "b")
		for _, tp := range taps {
			tp.expect("a", "b")
		}
		c.expectNoMore(taps...)
	}},
	{sharing, "NamelessConsumerMaySubscribeTwice", func(s *scene) {
		c := s.connect()
		first, second := c.subscribe(subConfig{Topic: s.topic("a")}), c.subscribe(subConfig{Topic: s.topic("a")})
		c.toTopic(s.topic("a"), "a", "b")
		first.expect("a", "b")
		second.expect("a", "b")
	}},
	{sharing, "GroupIsSeparateForEachSelector", func(s *scene) {
		c := s.connect()
		narrow, wide := c.subscribe(subConfig{Topic: s.topic("a"), Group: "g"}), c.subscribe(subConfig{Topic: s.topic("+"), Group: "g"})
		c.send(onTopic(s.topic("b"), "b"), onTopic(s.topic("a"), "a"))
		narrow.expect("a")
		wide.expect("b", "a")
	}},
	{sharing, "LostMembersMessagesGoToAnother", func(s *scene) {
		c, lost, cfg := s.connect(), s.connect(), subConfig{Topic: s.topic("a"), Group: "g"}
		held := lost.hold(cfg)
		c.toTopic(s.topic("a"), "a", "b", "c")
		held.expect("a", "b", "c")
		survivor := c.subscribe(cfg)
		lost.crash()
		survivor.expectAnyOrder("a", "b", "c")
	}},
	{sharing, "BusyMemberLeavesTheRestToOthers", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 10)
		queue := c.newQueue(bodies...)
		c.handle(subConfig{Queue: queue, Prefetch: 3}, s.gate().ack).expect(bodies[0])
		c.subscribe(subConfig{Queue: queue}).expect(bodies[3:]...)
	}},
	{sharing, "PrefetchIs32ByDefault", func(s *scene) { checkPrefetch(s, subConfig{}, 32) }},
	{sharing, "PrefetchGrowsWithConcurrency", func(s *scene) { checkPrefetch(s, subConfig{Concurrency: 20}, 40) }},
	{sharing, "StuckSubscriptionHoldsUpNoOther", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 200)
		c.handle(subConfig{Topic: s.topic("a")}, s.gate().ack)
		tp := c.subscribe(subConfig{Topic: s.topic("+")})
		c.toTopic(s.topic("a"), bodies...)
		tp.expect(bodies...)
	}},
}

func checkShared(s *scene, cfg subConfig) {
	s.t.Helper()
	cfg.Prefetch = 2
	c := s.connect()
	first, second := c.hold(cfg), s.connect().hold(cfg)
	c.toTopic(s.topic("a"), "a", "b", "c", "d")
	got := []string{first.next().body, first.next().body, second.next().body, second.next().body}
	slices.Sort(got)
	s.equal("what the two members hold", got, []string{"a", "b", "c", "d"})
}

// checkPrefetch wants a subscription to hold n messages and leave the next.
func checkPrefetch(s *scene, cfg subConfig, n int) {
	s.t.Helper()
	c, bodies := s.connect(), numbered("m", n+2)
	cfg.Queue = c.newQueue(bodies...)
	c.hold(cfg).expectAnyOrder(bodies[:n]...)
	c.subscribe(subConfig{Queue: cfg.Queue}).expect(bodies[n:]...)
}

var orderCases = []testCase{
	{ordering, "SinglePublishesKeepTheirOrder", func(s *scene) { checkOrder(s, pubConfig{}, 30, 1) }},
	{ordering, "BatchesKeepTheirOrder", func(s *scene) { checkOrder(s, pubConfig{}, 600, 200) }},
	{ordering, "NoConfirmKeepsTheOrder", func(s *scene) { checkOrder(s, pubConfig{NoConfirm: true}, 300, 1) }},
	{ordering, "BatchKeepsItsOrderAcrossAddressForms", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 20)
		tp := c.subscribe(subConfig{Queue: s.queue("q"), Topic: s.topic("a")})
		batch := copies(message{Queue: tp.Queue()}, bodies...)
		for i := 0; i < len(batch); i += 2 {
			batch[i] = onTopic(s.topic("a"), bodies[i])
		}
		c.send(batch...)
		tp.expect(bodies...)
	}},
	{ordering, "SmallMessageDoesNotOvertakeALargeOne", func(s *scene) {
		c, large := s.connect(), string(noise(1<<20))
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		c.toQueue(tp.Queue(), "a", large, "b")
		tp.expect("a", large, "b")
	}},
	{ordering, "EachGoroutineKeepsItsOwnOrder", func(s *scene) {
		const goroutines, each = 8, 15
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		s.startEach("Publish", goroutines, func(i int) (err error) {
			for n := 0; n < each && err == nil; n++ {
				err = c.try(onQueue(tp.Queue(), fmt.Sprintf("g%d-%d", i, n)))
			}
			return err
		}).succeeds()
		expectSequences(tp, goroutines*each)
	}},
	{ordering, "OneHandlerRunsAtATimeByDefault", func(s *scene) { checkConcurrency(s, 0, 1) }},
	{ordering, "ConcurrencyIsReachedButNotExceeded", func(s *scene) { checkConcurrency(s, 4, 4) }},
	{ordering, "OneKeyRunsOneAtATimeAndInOrder", func(s *scene) {
		const keys, each = 5, 40
		c := s.connect()
		var running sync.Map
		overlaps := newFeed[string]()
		tp := c.handle(subConfig{Queue: s.queue("q"), Concurrency: 8}, func(_ context.Context, d *delivery) (status, error) {
			if _, busy := running.LoadOrStore(d.Key, true); busy {
				overlaps.add(d.Key)
			}
			runtime.Gosched()
			running.Delete(d.Key)
			return messaging.Ack, nil
		})
		var batch []message
		for i := range keys * each {
			key := fmt.Sprint("k", i/2%keys) // in pairs, to tempt two workers
			batch = append(batch, message{Queue: tp.Queue(), Key: key, Body: fmt.Appendf(nil, "%s-%d", key, i/(2*keys)*2+i%2)})
		}
		c.send(batch...)
		expectSequences(tp, len(batch))
		tp.close()
		s.equal("the keys that ran twice at once", overlaps.all(), []string(nil))
	}},
	{ordering, "BusyKeyHoldsUpNoOtherKey", func(s *scene) {
		c, slow := s.connect(), s.gate()
		tp := c.handle(subConfig{Queue: s.queue("q"), Concurrency: 2}, func(_ context.Context, d *delivery) (status, error) {
			if d.Key == "slow" {
				slow.wait()
			}
			return messaging.Ack, nil
		})
		c.send(copies(message{Queue: tp.Queue(), Key: "slow"}, "slow0", "slow1", "slow2")...)
		tp.expect("slow0")
		for _, key := range numbered("k", 8) {
			c.send(message{Queue: tp.Queue(), Key: key, Body: []byte(key)})
			tp.expect(key)
		}
		slow.open()
		tp.expect("slow1", "slow2")
	}},
	{ordering, "RetryRejoinsBehindLaterMessages", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		c.send(copies(message{Queue: queue, Key: "k"}, "a", "b", "c")...)
		tp := c.hold(subConfig{Queue: queue, Prefetch: 1, Retry: soon})
		tp.one("a").requeue()
		b := tp.one("b")
		outlast(soon.Delay)
		b.ack()
		tp.one("c").ack()
		tp.attempt("a", 2)
	}},
}

// checkOrder publishes n messages over several topics, batch at a time.
func checkOrder(s *scene, cfg pubConfig, n, batch int) {
	s.t.Helper()
	c, bodies := s.connect(), numbered("m", n)
	tp, out := c.subscribe(subConfig{Topic: s.topic("+")}), c.publisher(cfg)
	msgs := make([]message, n)
	for i, body := range bodies {
		msgs[i] = onTopic(s.topic(fmt.Sprint(i%3)), body)
	}
	for part := range slices.Chunk(msgs, batch) {
		out.send(part...)
	}
	tp.expect(bodies...)
}

// expectSequences reads n bodies of the form "name-number", in which each
// name's numbers must count up from zero.
func expectSequences(tp *tap, n int) {
	tp.s.t.Helper()
	due := map[string]int{}
	for range n {
		body := tp.next().body
		name, _, _ := strings.Cut(body, "-")
		tp.s.equal("the next message of "+name, body, fmt.Sprintf("%s-%d", name, due[name]))
		due[name]++
	}
}

func checkConcurrency(s *scene, concurrency, want int) {
	s.t.Helper()
	c, bodies, release := s.connect(), numbered("m", want+2), s.gate()
	queue := c.newQueue(append(bodies, marker)...)
	tp := c.handle(subConfig{Queue: queue, Concurrency: concurrency, Prefetch: len(bodies)}, release.ack)
	tp.expectAnyOrder(bodies[:want]...)
	// Once another consumer has the marker, the first was sent all before it.
	c.subscribe(subConfig{Queue: queue}).expect(marker)
	s.equal("the handlers running", tp.Stats().InFlight, want)
	release.open()
	tp.expectAnyOrder(bodies[want:]...)
}
