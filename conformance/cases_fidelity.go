package conformance

import (
	"errors"
	"fmt"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

var fidelityCases = []testCase{
	{fidelity, "ExpiredMessageReachesNoHandler", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		c.send(message{Queue: queue, Body: []byte("expired"), TTL: brief})
		outlast(brief)
		c.expectEmpty(queue)
	}},
	{fidelity, "MessageExpiresBehindOneThatDoesNot", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		c.send(message{Queue: queue, Body: []byte("a"), TTL: time.Hour}, message{Queue: queue, Body: []byte("expired"), TTL: brief}, onQueue(queue, "b"))
		outlast(brief)
		c.subscribe(subConfig{Queue: queue}).expect("a", "b")
	}},
	{fidelity, "MessageExpiresWhileWaitingForAWorker", func(s *scene) {
		c, release := s.connect(), s.gate()
		tp := c.handle(subConfig{Queue: c.newQueue("a")}, release.ack)
		tp.expect("a")
		c.send(message{Queue: tp.Queue(), Body: []byte("expired"), TTL: brief})
		outlast(brief)
		release.open()
		c.expectNoMore(tp)
	}},
	{fidelity, "RetryDoesNotRenewTheTTL", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: s.queue("q"), Retry: soon})
		a, ttl := deliverWithTTL(c, tp)
		outlast(ttl)
		a.requeue()
		c.expectNoRetry(tp)
	}},
	{fidelity, "ExistingRetryExpiresAndIsCounted", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: c.newQueue(), Existing: true, Retry: soon})
		a, ttl := deliverWithTTL(c, tp)
		want := tp.Stats().Expired + 1
		outlast(ttl)
		a.requeue()
		s.eventually("Stats.Expired", want, func() any { return tp.Stats().Expired })
		c.expectNoMore(tp)
	}},
	{fidelity, "RedeliveryDoesNotRenewTheTTL", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: s.queue("q")})
		_, ttl := deliverWithTTL(c, tp)
		outlast(ttl)
		c.bounce()
		c.expectNoMore(tp)
	}},
	{fidelity, "TTLBelowAMillisecondIsNotForEver", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		c.send(message{Queue: queue, Body: []byte("expired"), TTL: time.Nanosecond})
		outlast(time.Nanosecond)
		c.expectEmpty(queue)
	}},
	{fidelity, "ExpiredMessageIsNoDeadLetter", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		c.send(message{Queue: queue, Body: []byte("expired"), TTL: brief})
		outlast(brief)
		c.expectEmpty(queue)
		c.expectCounts(queue, messaging.QueueInfo{})
	})},
	{fidelity, "LiveTTLArrivesAndSurvivesARetry", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: s.queue("q"), Retry: soon})
		c.send(message{Queue: tp.Queue(), Body: []byte("a"), TTL: time.Hour})
		for n := 1; n <= 2; n++ {
			a := tp.attempt("a", n)
			s.equal("TTL", a.TTL, time.Hour)
			a.requeue()
		}
	}},
	{fidelity, "TTLOfYearsArrives", func(s *scene) {
		checkCarried(s, message{Topic: s.topic("a"), ID: "id", TTL: 5 * 365 * 24 * time.Hour})
	}},
	{fidelity, "TopicMessageKeepsEveryProperty", func(s *scene) { checkCarried(s, fullMessage(message{Topic: s.topic("a.b/c")})) }},
	{fidelity, "QueueMessageKeepsEveryProperty", func(s *scene) { checkCarried(s, fullMessage(message{Queue: s.queue("a.b/c")})) }},
	{fidelity, "ExchangeMessageKeepsEveryProperty", withExchanges(func(s *scene) {
		c, x := s.connect(), messaging.Exchange{Name: s.exchange("x"), Type: "fanout"}
		tp, m := c.bound("q", x, messaging.Binding{}), fullMessage(message{Exchange: x.Name, RoutingKey: "a.b/c"})
		c.send(m)
		s.sameMessage(tp.next().Message, m)
	})},
	{fidelity, "BareMessageGainsNoProperty", func(s *scene) { checkCarried(s, message{Topic: s.topic("a"), ID: "id"}) }},
	{fidelity, "TimestampIsCarriedInWholeSeconds", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		c.send(message{Queue: tp.Queue(), Timestamp: time.Unix(1e9, 999e6).In(time.FixedZone("", 3600))})
		s.equal("Timestamp", tp.next().Timestamp.UTC(), time.Unix(1e9, 0).UTC())
	}},
	{fidelity, "UserIDIsCarriedOrRefused", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		if err := c.try(message{Queue: tp.Queue(), Body: []byte("a"), UserID: s.name("user")}); err != nil {
			s.equal("a refusal to publish as another user is ErrUnconfirmed", errors.Is(err, messaging.ErrUnconfirmed), false)
		} else {
			s.equal("UserID", tp.one("a").UserID, s.name("user"))
		}
		c.expectNoMore(tp)
	}},
	{fidelity, "HeadersAreAnyText", func(s *scene) {
		checkCarried(s, message{Topic: s.topic("a"), ID: "id", Headers: map[string]string{
			"empty": "", "Case": "upper", "case": "lower", "number": "007", "true": "true", "世界 ü": "line\r\nbreak\x00",
			"x-attempt": "9", "x-match": "any", "from": "someone", "cc": "lower",
		}})
	}},
	{fidelity, "HeldDeliveriesHaveDistinctTags", func(s *scene) {
		c := s.connect()
		got := c.hold(subConfig{Queue: c.newQueue("a", "b")}).expect("a", "b")
		s.equal("two held deliveries have one Tag", got[0].Tag == got[1].Tag, false)
	}},
	{fidelity, "DeliveredMessageCanBePublishedAgain", func(s *scene) {
		c := s.connect()
		tp := c.hold(subConfig{Queue: s.queue("q"), Topic: s.topic("#"), Retry: soon})
		for _, m := range []message{fullMessage(message{Topic: s.topic("a.b/c")}), fullMessage(message{Queue: tp.Queue()})} {
			c.publisher(pubConfig{Name: s.name("first")}).send(m)
			tp.next().requeue()
			retried := tp.attempt(string(m.Body), 2)
			retried.ack()
			c.send(retried.Message)
			again := tp.attempt(string(m.Body), 1)
			again.ack()
			s.sameMessage(again.Message, m)
			s.equal("From", again.From, "")
		}
	}},
	{fidelity, "NativeSurvivesRetryAndReplay", withNative(withAdmin(func(s *scene) {
		if s.h.Native == nil {
			s.t.Fatal("conformance: the Harness needs a Native, or driver.Native in Lacks")
		}
		c := s.connect()
		queue := c.newQueue()
		c.send(message{Queue: queue, Body: []byte("a"), Native: s.h.Native})
		s.equal("Native is nil", checkSurvives(c, queue).Native == nil, false)
	}))},
	{fidelity, "ForeignMessageSurvivesRetryAndReplay", withAdmin(func(s *scene) {
		c := s.connect()
		queue := c.queueWithForeign("a")
		first := checkSurvives(c, queue)
		s.equal("Queue", first.Queue, queue)
		for name := range first.Headers {
			s.equal("the header "+name+" is one that cannot be published again", driver.ReservedHeader(name), false)
		}
	})},
	{fidelity, "ForeignMessageIsRetriedOnAnExistingQueue", func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.queueWithForeign("a"), Existing: true, Retry: soon}, atFirst(always(messaging.Requeue, errBoom)))
		first := tp.attempt("a", 1)
		s.equal("the retry's Headers", tp.attempt("a", 2).Headers, first.Headers)
	}},
}

// queueWithForeign is newQueue with one message from another client, or from
// Ferry with a broker's header if the transport has no other clients.
func (p *peer) queueWithForeign(body string) string {
	p.s.t.Helper()
	queue := p.newQueue()
	if publish := p.s.h.PublishForeign; publish != nil {
		publish(p.s.t, queue, []byte(body))
	} else {
		p.send(message{Queue: queue, Body: []byte(body), ID: "id", Headers: map[string]string{"x-first-death-queue": "other"}})
	}
	return queue
}

// fullMessage gives an addressed message every property that all brokers take.
func fullMessage(m message) message {
	m.Body, m.Headers = []byte("full"), map[string]string{"k": "v", "trace": "00-ab"}
	m.ID, m.Key = "id-1", "key-1"
	m.ContentType, m.ContentEncoding, m.CorrelationID, m.ReplyTo = "text/plain", "identity", "corr-1", "answers"
	m.Type, m.AppID, m.Timestamp = "order.placed", "shop", time.Unix(1_700_000_000, 0)
	m.Priority, m.Transient = 3, true
	return m
}

// sameMessage compares all that is portable: not Native, time zones, or
// whether an empty map is nil. An empty body arrives as nil.
func (s *scene) sameMessage(got, want message) {
	s.t.Helper()
	if len(want.Body) == 0 {
		want.Body = nil
	}
	s.equal("the message", portable(got), portable(want))
}

func portable(m message) message {
	m.Native, m.Timestamp = nil, m.Timestamp.UTC()
	if len(m.Headers) == 0 {
		m.Headers = nil
	}
	return m
}

// checkCarried wants m, which has a Topic or a Queue, to arrive as it is.
func checkCarried(s *scene, m message) {
	s.t.Helper()
	c := s.connect()
	tp := c.subscribe(subConfig{Topic: m.Topic, Queue: m.Queue})
	c.send(m)
	a := tp.attempt(string(m.Body), 1)
	s.sameMessage(a.Message, m)
	s.equal("Redelivered", a.Redelivered, false)
}

// checkSurvives takes the queue's message "a" through a retry and a replay,
// and returns it as it first came.
func checkSurvives(c *peer, queue string) message {
	s := c.s
	s.t.Helper()
	tp := c.hold(subConfig{Queue: queue, Retry: soon})
	first := tp.attempt("a", 1)
	first.requeue()
	retried := tp.attempt("a", 2)
	retried.drop()
	c.expectDead(queue, "a")
	c.replay(queue, 1)
	for _, later := range []arrival{retried, tp.attempt("a", 1)} {
		s.equal("Headers", portable(later.Message).Headers, portable(first.Message).Headers)
		s.equal("Native", later.Native, first.Native)
	}
	return first.Message
}

// deliverWithTTL returns a message that reached tp within its TTL, and that
// TTL. It tries longer ones until the machine is quick enough.
func deliverWithTTL(c *peer, tp *tap) (arrival, time.Duration) {
	c.s.t.Helper()
	for ttl := 3 * brief; ttl < c.s.patience; ttl *= 2 {
		body := fmt.Sprint("lives ", ttl)
		c.send(message{Queue: tp.Queue(), Body: []byte(body), TTL: ttl}, onQueue(tp.Queue(), marker))
		a := tp.next()
		if a.body == body {
			tp.one(marker).ack()
			return a, ttl
		}
		a.ack()
	}
	c.s.fatalf("no message with a TTL below %v arrived", c.s.patience)
	return arrival{}, 0
}
