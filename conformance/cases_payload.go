package conformance

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

var payloadCases = []testCase{
	{payload, "BodyIsAnyBytes", func(s *scene) {
		everyByte := make([]byte, 256)
		for i := range everyByte {
			everyByte[i] = byte(i)
		}
		bodies := []string{string(everyByte), "", "\x00", "\xff\xfe", "null", `"text"`, `{ "b": 1.0,  "a": 2 }`, "{", " \r\n"}
		c := s.connect()
		tp := c.subscribe(subConfig{Topic: s.topic("a")})
		c.toTopic(s.topic("a"), bodies...)
		tp.expect(bodies...)
	}},
	{payload, "LargestBodyIsCarried", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		body := noise(messaging.MaxBodySize)
		c.send(message{Queue: tp.Queue(), Body: body, Headers: map[string]string{"k": "v"}}, onQueue(tp.Queue(), "next"))
		tp.expect(string(body), "next")
	}},
	{payload, "OversizeBodyIsInvalid", func(s *scene) {
		checkInvalid(s, map[string]func(*message){"body": func(m *message) { m.Body = make([]byte, messaging.MaxBodySize+1) }})
	}},
	{payload, "LongestTextPropertiesAreCarried", func(s *scene) {
		long := strings.Repeat("x", messaging.MaxNameSize)
		checkCarried(s, message{
			Topic: padded(s.topic("a")), ID: long, Key: long, ContentType: long, CorrelationID: long, ReplyTo: long,
			ContentEncoding: long, Type: long, AppID: long, Headers: map[string]string{long: long},
		})
	}},
	{payload, "OversizeTextPropertiesAreInvalid", func(s *scene) {
		long := strings.Repeat("é", messaging.MaxNameSize/2+1) // the limit counts bytes
		checkInvalid(s, map[string]func(*message){
			"Queue":           func(m *message) { m.Queue = long },
			"Topic":           func(m *message) { m.Queue, m.Topic = "", long },
			"ID":              func(m *message) { m.ID = long },
			"Key":             func(m *message) { m.Key = long },
			"ContentType":     func(m *message) { m.ContentType = long },
			"CorrelationID":   func(m *message) { m.CorrelationID = long },
			"ReplyTo":         func(m *message) { m.ReplyTo = long },
			"ContentEncoding": func(m *message) { m.ContentEncoding = long },
			"Type":            func(m *message) { m.Type = long },
			"AppID":           func(m *message) { m.AppID = long },
			"UserID":          func(m *message) { m.UserID = long },
			"header name":     func(m *message) { m.Headers = map[string]string{long: "v"} },
		})
	}},
	{payload, "LongestQueueNameRetriesAndDeadLetters", withAdmin(func(s *scene) {
		c, queue := s.connect(), padded(s.name("q"))
		s.queues[queue] = true
		tp := c.hold(subConfig{Queue: queue, Retry: soon})
		c.toQueue(queue, "a")
		tp.one("a").requeue()
		tp.attempt("a", 2).drop()
		c.expectDead(queue, "a")
	})},
	{payload, "LongestNamesMakeASubscription", func(s *scene) {
		c, topic, from := s.connect(), padded(s.topic("a")), padded(s.name("from"))
		own := c.consumer(identity{Name: padded(s.name("me"))}).subscribe(subConfig{Topic: topic, From: from})
		shared := c.subscribe(subConfig{Topic: topic, From: from, Group: padded("g")})
		c.publisher(pubConfig{Name: from}).toTopic(topic, "a")
		s.equal("From", own.one("a").From, from)
		shared.expect("a")
	}},
	{payload, "OversizeNamesAreInvalid", func(s *scene) {
		c, long := s.connect(), padded(s.name("n"))+"x"
		for what, err := range map[string]error{
			"publisher's Name": errOf(c.conn.Publisher(s.ctx, pubConfig{Name: long})),
			"consumer's Name":  errOf(c.conn.Consumer(s.ctx, identity{Name: long})),
			"consumer's ID":    errOf(c.conn.Consumer(s.ctx, identity{ID: long})),
			"RPC Name":         errOf(c.conn.RPC(s.ctx, messaging.RPCConfig{Name: long})),
			"watched name":     errOf(c.conn.Watch(s.ctx, messaging.RoleConsumer, long, func(bool) {})),
			"Queue":            c.trySubscribe(subConfig{Queue: long}),
			"Topic":            c.trySubscribe(subConfig{Topic: long}),
			"From":             c.trySubscribe(subConfig{From: long}),
			"Group":            c.trySubscribe(subConfig{Topic: s.topic("a"), Group: long}),
			"declared queue":   c.admin.Declare(s.ctx, queueOnly(messaging.Queue{Name: long})),
		} {
			s.fails("an oversize "+what, err, messaging.ErrInvalid)
		}
	}},
	{payload, "NamesMayHoldPunctuationAndAnyScript", func(s *scene) {
		const odd = `ü 世界 a.b/c:d%2f"e"`
		c := s.connect()
		tp := c.consumer(identity{Name: s.name(odd)}).subscribe(subConfig{Queue: s.queue(odd)})
		s.equal("Queue", tp.Queue(), s.queue(odd))
		c.publisher(pubConfig{Name: s.name(odd)}).toQueue(s.queue(odd), "a")
		s.equal("From", tp.one("a").From, s.name(odd))
	}},
	{payload, "LargestHeadersAreCarried", func(s *scene) {
		checkCarried(s, message{Topic: s.topic("a"), ID: "id", Headers: headersOfSize(messaging.MaxHeaders, messaging.MaxHeadersSize)})
	}},
	{payload, "OversizeHeadersAreInvalid", func(s *scene) {
		checkInvalid(s, map[string]func(*message){
			"number of headers": func(m *message) { m.Headers = headersOfSize(messaging.MaxHeaders+1, 8*(messaging.MaxHeaders+1)) },
			"size of headers":   func(m *message) { m.Headers = headersOfSize(1, messaging.MaxHeadersSize+1) },
		})
	}},
	{payload, "ReservedHeadersAreInvalid", func(s *scene) {
		flaws := map[string]func(*message){}
		for _, name := range []string{"CC", "BCC", "x-death", "x-delivery-count", "x-acquired-count", "ferry-attempt"} {
			flaws["header "+name] = func(m *message) { m.Headers = map[string]string{name: "1"} }
		}
		checkInvalid(s, flaws)
	}},
	{payload, "AddressIsExactlyOneForm", func(s *scene) {
		checkInvalid(s, map[string]func(*message){
			"lack of an address":     func(m *message) { m.Queue = "" },
			"Topic beside its Queue": func(m *message) { m.Topic = s.topic("a") },
			"RoutingKey alone":       func(m *message) { m.Queue, m.RoutingKey = "", m.Queue },
		})
	}},
	{payload, "PublishingToAPatternIsInvalid", func(s *scene) {
		checkInvalid(s, map[string]func(*message){
			"+ level": func(m *message) { m.Queue, m.Topic = "", s.topic("+") },
			"# level": func(m *message) { m.Queue, m.Topic = "", s.topic("#") },
		})
	}},
	{payload, "NegativeTTLIsInvalid", func(s *scene) {
		checkInvalid(s, map[string]func(*message){"TTL": func(m *message) { m.TTL = -time.Second }})
	}},
	{payload, "PublishLeavesItsArgumentsAlone", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		build := func() []message {
			return []message{{Queue: queue, Body: []byte("a"), Key: "k", TTL: time.Hour, Headers: map[string]string{"k": "v"}}, onQueue(queue, "b")}
		}
		msgs := build()
		c.publisher(pubConfig{Name: s.name("p")}).send(msgs...)
		s.equal("the messages after Publish", msgs, build())
	}},
	{payload, "PublisherMayReuseItsBuffers", func(s *scene) { checkBuffersReusable(s, pubConfig{}) }},
	{payload, "NoConfirmPublisherMayReuseItsBuffers", func(s *scene) { checkBuffersReusable(s, pubConfig{NoConfirm: true}) }},
	{payload, "EachHandlerOwnsItsCopy", func(s *scene) {
		c := s.connect()
		first, second := c.hold(subConfig{Topic: s.topic("a")}), c.hold(subConfig{Topic: s.topic("+")})
		m := message{Topic: s.topic("a"), Body: []byte("body"), Headers: map[string]string{"k": "v"}}
		c.send(m)
		mine, theirs := first.one("body"), second.one("body")
		scribble(&mine.Message)
		s.unscribbled("another handler's message", theirs.Message)
		s.unscribbled("the publisher's message", m)
	}},
	{payload, "AppendingToABodySparesItsNeighbours", func(s *scene) {
		c, bodies := s.connect(), numbered("m", 8)
		got := c.hold(subConfig{Queue: c.newQueue(bodies...)}).expect(bodies...)
		for _, a := range got {
			clear(a.Body[len(a.Body):cap(a.Body)])
		}
		for _, a := range got {
			s.equal("a neighbour's body", string(a.Body), a.body)
		}
	}},
	{payload, "BodyOutlivesItsHandler", func(s *scene) {
		c := s.connect()
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		for _, body := range numbered("m", 10) {
			c.send(message{Queue: tp.Queue(), Body: []byte(body), Headers: map[string]string{"k": body}})
			tp.expect(body)
		}
		for _, a := range tp.arrivals.all() {
			s.equal("a kept body", string(a.Body), a.body)
			s.equal("a kept header", a.Headers["k"], a.body)
		}
	}},
	{payload, "HandlersChangesReachNeitherRetryNorDeadLetter", withAdmin(func(s *scene) {
		c, queue := s.connect(), s.queue("q")
		retry := soon
		retry.MaxAttempts = 2
		tp := c.handle(subConfig{Queue: queue, Retry: retry}, func(_ context.Context, d *delivery) (status, error) {
			scribble(&d.Message)
			return messaging.Requeue, nil
		})
		c.send(message{Queue: queue, Body: []byte("body"), Headers: map[string]string{"k": "v"}})
		tp.expect("body", "body")
		letter := c.expectDead(queue, "body")[0].Message
		s.unscribbled("the dead letter", letter)
		scribble(&letter)
		s.unscribbled("the dead letter listed again", c.expectDead(queue, "body")[0].Message)
	})},
}

// padded lengthens a name to the limit.
func padded(name string) string { return name + strings.Repeat("x", messaging.MaxNameSize-len(name)) }

// noise returns bytes that do not compress or repeat.
func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}

// headersOfSize returns n headers whose names and values add up to size.
func headersOfSize(n, size int) map[string]string {
	headers := make(map[string]string, n)
	for i := range n {
		name := fmt.Sprintf("h%04d", i)
		headers[name] = strings.Repeat("v", size/n-len(name))
	}
	return headers
}

// scribble overwrites a message whose body is "body" and whose header k is v.
func scribble(m *message) {
	copy(m.Body, "XXXX")
	if m.Headers != nil {
		m.Headers["k"], m.Headers["added"] = "X", "X"
	}
}

func (s *scene) unscribbled(what string, m message) {
	s.t.Helper()
	s.equal("the body of "+what, string(m.Body), "body")
	s.equal("the headers of "+what, m.Headers, map[string]string{"k": "v"})
}

// checkInvalid gives a good message each flaw in turn. Nothing may be sent.
func checkInvalid(s *scene, flaws map[string]func(*message)) {
	s.t.Helper()
	c := s.connect()
	queue := c.newQueue()
	for what, flaw := range flaws {
		m := onQueue(queue, "bad")
		flaw(&m)
		s.refused("a message with a bad "+what, c.try(m), messaging.ErrInvalid)
	}
	c.expectEmpty(queue)
}

func checkBuffersReusable(s *scene, cfg pubConfig) {
	s.t.Helper()
	c, bodies := s.connect(), numbered("m", 10)
	out, m := c.publisher(cfg), message{Queue: c.newQueue(), Body: make([]byte, 2), Headers: map[string]string{}}
	for _, body := range bodies {
		copy(m.Body, body)
		m.Headers["k"] = body
		out.send(m)
		clear(m.Body)
		clear(m.Headers)
	}
	for _, a := range c.subscribe(subConfig{Queue: m.Queue}).expect(bodies...) {
		s.equal("the header", a.Headers["k"], a.body)
	}
}
