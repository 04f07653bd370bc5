package conformance

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ferrymq/ferry/messaging"
)

var deadLetterCases = []testCase{
	{deadLetters, "MaxAttemptsEndsInADeadLetter", withAdmin(func(s *scene) { checkExhausted(s, 3, 3) })},
	{deadLetters, "MaxAttemptsIsTenByDefault", withAdmin(func(s *scene) { checkExhausted(s, 0, 10) })},
	{deadLetters, "DropKeepsTheWholeMessageAtOnce", withAdmin(func(s *scene) {
		c, began := s.connect(), time.Now()
		tp, m := c.handle(subConfig{Topic: s.topic("#")}, always(messaging.Drop, errBoom)), fullMessage(message{Topic: s.topic("a.b/c")})
		c.publisher(pubConfig{Name: s.name("p")}).send(m)
		letter := c.expectDead(tp.Queue(), string(m.Body))[0]
		s.sameMessage(letter.Message, m)
		s.equal("From", letter.From, s.name("p"))
		s.equal("Attempts", letter.Attempts, 1)
		s.equal("Reason", letter.Reason, errBoom.Error())
		if letter.At.Sub(began) < -time.Second || time.Until(letter.At) > time.Second {
			s.fatalf("At is %v; want the time of the Drop, soon after %v", letter.At, began)
		}
	})},
	{deadLetters, "DropWithNoErrorStillHasAReason", withAdmin(func(s *scene) {
		s.equal("the reason is empty", reasonFor(s, subConfig{}, always(messaging.Drop, nil)) == "", false)
	})},
	{deadLetters, "RequeueWithNoErrorStillHasAReason", withAdmin(func(s *scene) {
		s.equal("the reason is empty", reasonFor(s, subConfig{Retry: oneTry}, always(messaging.Requeue, nil)) == "", false)
	})},
	{deadLetters, "PanicIsTheReason", withAdmin(func(s *scene) {
		s.mentions("the reason", reasonFor(s, subConfig{Retry: oneTry}, panics), errBoom.Error())
	})},
	{deadLetters, "AckTimeoutIsTheReason", withAdmin(func(s *scene) {
		s.mentions("the reason", reasonFor(s, subConfig{Retry: oneTry, AckTimeout: brief}, acksWhenCancelled), "timeout")
	})},
	{deadLetters, "HugeOrBinaryReasonLosesNoDeadLetter", withAdmin(func(s *scene) {
		reason := reasonFor(s, subConfig{}, always(messaging.Drop, errors.New("boom\xff\x00"+strings.Repeat("世", 1<<18))))
		s.mentions("the reason", reason, "boom")
		s.equal("the reason is valid UTF-8", utf8.ValidString(reason), true)
	})},
	{deadLetters, "LargestHeadersLeaveRoomForRetryAndReason", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: s.queue("q"), Retry: soon})
		m := message{Queue: tp.Queue(), ID: "id", Body: []byte("a"), Headers: headersOfSize(messaging.MaxHeaders, messaging.MaxHeadersSize)}
		c.send(m)
		tp.one("a").requeue()
		tp.one("a").settle(messaging.Drop, errors.New(strings.Repeat("x", 1<<16)))
		s.sameMessage(c.expectDead(tp.Queue(), "a")[0].Message, m)
	})},
	{deadLetters, "DeadLetterIsOnlyItsOwnQueues", withAdmin(func(s *scene) {
		c := s.connect()
		failing, other := c.hold(subConfig{Topic: s.topic("a")}), c.subscribe(subConfig{Topic: s.topic("#")})
		c.toTopic(s.topic("a"), "a")
		other.expect("a")
		failing.one("a").drop()
		c.expectDead(failing.Queue(), "a")
		c.expectDead(other.Queue())
		c.replay(failing.Queue(), 1)
		failing.expect("a")
		c.expectNoMore(other)
	})},
	{deadLetters, "ListingRemovesNothing", withAdmin(func(s *scene) {
		c, bodies := s.connect(), numbered("m", 5)
		queue := c.deadQueue(bodies...)
		for range 3 {
			s.equal("a listing", deadBodies(c.listDead(queue, 0)), bodies)
		}
		c.expectCounts(queue, messaging.QueueInfo{DeadLetters: len(bodies)})
		c.expectEmpty(queue)
	})},
	{deadLetters, "ListingGivesTheOldestUpToItsLimit", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.deadQueue("a", "b", "c")
		s.equal("a listing of 2", deadBodies(c.listDead(queue, 2)), []string{"a", "b"})
		s.equal("a listing of 1", deadBodies(c.listDead(queue, 1)), []string{"a"})
		s.equal("a listing of 9", deadBodies(c.listDead(queue, 9)), []string{"a", "b", "c"})
	})},
	{deadLetters, "QueueWithNoDeadLettersHasNothingToActOn", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue("a")
		c.expectDead(queue)
		c.replay(queue, 0)
		c.discard(queue, 0)
		c.get(queue, "a").ack()
	})},
	{deadLetters, "ReplayResetsTheAttemptAndKeepsTheRest", withAdmin(func(s *scene) {
		c := s.connect()
		tp, m := c.hold(subConfig{Topic: s.topic("#"), Retry: soon}), fullMessage(message{Topic: s.topic("a.b/c")})
		body := string(m.Body)
		c.publisher(pubConfig{Name: s.name("p")}).send(m)
		tp.one(body).requeue()
		tp.attempt(body, 2).drop()
		s.equal("Attempts", c.expectDead(tp.Queue(), body)[0].Attempts, 2)
		c.replay(tp.Queue(), 1)
		a := tp.attempt(body, 1)
		s.sameMessage(a.Message, m)
		s.equal("From", a.From, s.name("p"))
		c.expectDead(tp.Queue())
	})},
	{deadLetters, "ReplayPicksByID", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.deadQueue("a", "b", "c", "d")
		c.replay(queue, 2, "d", "unknown", "b", "b")
		c.expectDead(queue, "a", "c")
		tp := c.subscribe(subConfig{Queue: queue})
		tp.expectAnyOrder("b", "d")
		c.expectNoMore(tp)
	})},
	{deadLetters, "ReplayTakesOnlyWhatIsPresentAtTheCall", withAdmin(func(s *scene) {
		c, bodies := s.connect(), numbered("m", 20)
		tp := c.handle(subConfig{Queue: c.deadQueue(bodies...)}, always(messaging.Drop, errBoom))
		c.replay(tp.Queue(), len(bodies))
		tp.expectAnyOrder(bodies...)
		c.expectNoMore(tp)
		c.expectCounts(tp.Queue(), messaging.QueueInfo{Consumers: 1, DeadLetters: len(bodies)})
	})},
	{deadLetters, "ReplayStopsAtMaxLengthAndKeepsTheRest", withAdmin(func(s *scene) {
		c, bodies := s.connect(), numbered("m", 40)
		c.declare(queueOnly(messaging.Queue{Name: s.queue("q"), MaxLength: 3}))
		queue := c.deadQueue(bodies...)
		n, err := c.admin.Replay(s.ctx, queue)
		s.fails("Replay into a full queue", err, messaging.ErrUnconfirmed)
		s.mentions("the error", err.Error(), "full")
		s.equal("the queue took its MaxLength first, and not all", n >= 3 && n < len(bodies), true)
		c.expectCounts(queue, messaging.QueueInfo{Messages: n, DeadLetters: len(bodies) - n})
		dead := deadBodies(c.listDead(queue, 0))
		replayed := slices.DeleteFunc(bodies, func(body string) bool { return slices.Contains(dead, body) })
		s.equal("the messages that are no longer dead", len(replayed), n)
		c.subscribe(subConfig{Queue: queue}).expectAnyOrder(replayed...)
	})},
	{deadLetters, "DiscardPicksByIDOrTakesAll", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.deadQueue("a", "b", "c")
		c.discard(queue, 1, "b", "unknown")
		c.expectDead(queue, "a", "c")
		c.discard(queue, 2)
		c.expectDead(queue)
		c.expectEmpty(queue)
	})},
	{deadLetters, "DeadLetterAndItsReplayDoNotExpire", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: s.queue("q")})
		a, ttl := deliverWithTTL(c, tp)
		a.drop()
		outlast(ttl)
		c.expectDead(tp.Queue(), a.body)
		c.replay(tp.Queue(), 1)
		s.equal("the TTL of a replay", tp.one(a.body).TTL, time.Duration(0))
	})},
	{deadLetters, "ExistingRejectsToTheQueuesOwnExchange", withExchanges(func(s *scene) {
		c, queue, x := s.connect(), s.queue("q"), messaging.Exchange{Name: s.exchange("dlx"), Type: "fanout"}
		graveyard := c.bound("graveyard", x, messaging.Binding{})
		c.declare(queueOnly(messaging.Queue{Name: queue, Arguments: map[string]any{"x-dead-letter-exchange": x.Name}}))
		c.toQueue(queue, "a")
		c.handle(subConfig{Queue: queue, Existing: true}, always(messaging.Drop, errBoom))
		graveyard.expect("a")
	})},
	{deadLetters, "ExistingReportsWhatItRejects", func(s *scene) {
		c, retry := s.connect(), soon
		retry.MaxAttempts = 2
		tp := c.handle(subConfig{Queue: c.newQueue("a"), Existing: true, Retry: retry}, always(messaging.Requeue, errBoom))
		tp.attempt("a", 1)
		id := tp.attempt("a", 2).ID
		s.equal("the event's MessageID", c.event(messaging.EventDeadLettered).MessageID, id)
		tp.close()
		c.expectEmpty(tp.Queue())
	}},
}

// deadQueue returns a new queue with a dead letter for each body, whose ID is
// that body.
func (p *peer) deadQueue(bodies ...string) string {
	p.s.t.Helper()
	tp := p.handle(subConfig{Queue: p.s.queue("q")}, always(messaging.Drop, errBoom))
	for _, body := range bodies {
		p.send(message{Queue: tp.Queue(), ID: body, Body: []byte(body)})
		tp.expect(body)
	}
	tp.close()
	p.expectDead(tp.Queue(), bodies...)
	return tp.Queue()
}

func (p *peer) discard(queue string, want int, ids ...string) {
	p.s.t.Helper()
	n, err := p.admin.Discard(p.s.ctx, queue, ids...)
	p.s.ok("Discard", err)
	p.s.equal("the count from Discard", n, want)
}

// reasonFor returns the reason of the dead letter that h makes.
func reasonFor(s *scene, cfg subConfig, h messaging.Handler) string {
	s.t.Helper()
	c := s.connect()
	cfg.Queue = c.newQueue("a")
	c.handle(cfg, h)
	return c.expectDead(cfg.Queue, "a")[0].Reason
}

func checkExhausted(s *scene, maxAttempts, want int) {
	s.t.Helper()
	c, retry := s.connect(), soon
	retry.MaxAttempts = maxAttempts
	tp := c.handle(subConfig{Queue: c.newQueue("a"), Retry: retry}, func(_ context.Context, d *delivery) (status, error) {
		if d.Attempt < want {
			return messaging.Requeue, errors.New("an earlier error")
		}
		return messaging.Requeue, errBoom
	})
	for n := 1; n <= want; n++ {
		tp.attempt("a", n)
	}
	letter := c.expectDead(tp.Queue(), "a")[0]
	s.equal("Attempts", letter.Attempts, want)
	s.mentions("the reason", letter.Reason, errBoom.Error())
	s.equal("the number of deliveries", len(tp.seen()), want)
}
