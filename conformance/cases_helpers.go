package conformance

import (
	"context"
	"fmt"
	"maps"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
)

type order struct {
	Item  string
	Count int
}

// helperCases cover middleware and the typed helpers.
var helperCases = []testCase{
	{fidelity, "MiddlewareWrapsInOrderAndMayChangeTheMessage", func(s *scene) {
		steps := newFeed[string]()
		c := s.connectWithMiddleware(stamping("outer", steps), messaging.Middleware{}, stamping("inner", steps))
		tp := c.subscribe(subConfig{Queue: s.queue("q")})
		msgs := []message{{Queue: tp.Queue(), Headers: map[string]string{"k": "v"}}}
		c.send(msgs...)
		s.equal("Headers", tp.next().Headers, map[string]string{"k": "v", "path": "/outer/inner"})
		s.equal("the caller's message", msgs, []message{{Queue: tp.Queue(), Headers: map[string]string{"k": "v"}}})
		s.equal("the steps", steps.all(), []string{"publish outer", "publish inner", "handle outer", "handle inner"})
	}},
	{calls, "MiddlewareWrapsCalls", func(s *scene) {
		steps := newFeed[string]()
		server := s.connect().handle(subConfig{Queue: s.queue("q")}, echo)
		c := s.connectWithMiddleware(stamping("outer", steps), stamping("inner", steps))
		s.ok("Call", c.caller(messaging.RPCConfig{}).echoes(onQueue(server.Queue(), "a")))
		s.equal("Headers", server.next().Headers, map[string]string{"path": "/outer/inner"})
		s.equal("the steps", steps.all(), []string{"call outer", "call inner"})
	}},
	{reporting, "MiddlewareSeesItsEndpointAndTheID", func(s *scene) {
		endpoints, ids := newFeed[messaging.Endpoint](), newFeed[string]()
		c := s.connectWithMiddleware(messaging.Middleware{
			Publish: func(at messaging.Endpoint, next messaging.PublishFunc) messaging.PublishFunc {
				return func(ctx context.Context, msgs ...message) error {
					endpoints.add(at)
					ids.add(msgs[0].ID)
					return next(ctx, msgs...)
				}
			},
			Handle: func(at messaging.Endpoint, next messaging.Handler) messaging.Handler {
				return func(ctx context.Context, d *delivery) (status, error) {
					endpoints.add(at)
					return next(ctx, d)
				}
			},
		})
		tp := c.named("me").subscribe(subConfig{Topic: s.topic("+"), Group: "g"})
		c.publisher(pubConfig{Name: s.name("p")}).toTopic(s.topic("a"), "a")
		s.equal("the ID that middleware saw", ids.all(), []string{tp.one("a").ID})
		connector, _ := s.h.Dial(s.t, s.h.Config)
		system := connector.Info().System
		s.equal("the endpoints", endpoints.all(), []messaging.Endpoint{
			{System: system, Name: s.name("p")},
			{System: system, Name: s.name("me"), Queue: tp.Queue(), Topic: s.topic("+"), Group: "g"},
		})
	}},
	{settling, "MiddlewaresPanicIsRetried", func(s *scene) {
		c := s.connectWithMiddleware(messaging.Middleware{Handle: func(_ messaging.Endpoint, next messaging.Handler) messaging.Handler {
			return func(ctx context.Context, d *delivery) (status, error) {
				if d.Attempt == 1 {
					panic(errBoom)
				}
				return next(ctx, d)
			}
		}})
		c.subscribe(subConfig{Queue: c.newQueue("a"), Retry: soon}).attempt("a", 2)
	}},
	{payload, "MiddlewaresMessageIsCheckedToo", func(s *scene) {
		c := s.connectWithMiddleware(messaging.Middleware{Publish: func(_ messaging.Endpoint, next messaging.PublishFunc) messaging.PublishFunc {
			return func(ctx context.Context, msgs ...message) error {
				msgs[0].Type = padded("") + "x"
				return next(ctx, msgs...)
			}
		}})
		s.refused("Publish", c.try(onTopic(s.topic("a"), "a")), messaging.ErrInvalid)
	}},
	{payload, "TypedValueMakesTheRoundTrip", func(s *scene) {
		c, got, want := s.connect(), newFeed[order](), order{"tea", 2}
		tp := c.handle(subConfig{Topic: s.topic("a")}, messaging.Handle(func(_ context.Context, o order, _ *delivery) error {
			got.add(o)
			return nil
		}))
		s.ok("Publish", messaging.Publish(s.ctx, c.pub, message{Topic: s.topic("a")}, want))
		s.equal("the value", take(s, got, "the value"), want)
		s.equal("ContentType", tp.next().ContentType, "application/json")
		tp.expectStats(messaging.Stats{Delivered: 1, Acked: 1})
	}},
	{payload, "TypedHelpersTakeAnotherCodec", func(s *scene) {
		c := s.connect()
		server := c.handle(subConfig{Queue: s.queue("q")}, messaging.ServeWith(textCodec{}, func(_ context.Context, n int, _ *messaging.Delivery) (int, error) { return 2 * n, nil }))
		doubled, err := messaging.CallWith[int](s.ctx, textCodec{}, c.caller(messaging.RPCConfig{}).rpc, message{Queue: server.Queue()}, 21)
		s.ok("CallWith", err)
		s.equal("the reply", doubled, 42)
		s.equal("ContentType", server.one("<21>").ContentType, "text/plain")
	}},
	{settling, "TypedHandlersErrorIsRetried", func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.newQueue("{}"), Retry: soon}, failingWith(errBoom))
		tp.attempt("{}", 1)
		tp.attempt("{}", 2)
	}},
	{deadLetters, "PermanentErrorIsADeadLetterAtOnce", withAdmin(func(s *scene) {
		c := s.connect()
		tp := c.handle(subConfig{Queue: c.newQueue("{}"), Retry: never}, failingWith(fmt.Errorf("wrapped: %w", messaging.Permanent(errBoom))))
		s.equal("Reason", c.expectDead(tp.Queue(), "{}")[0].Reason, "wrapped: boom")
	})},
	{deadLetters, "BodyThatDoesNotDecodeIsADeadLetterAtOnce", withAdmin(func(s *scene) {
		s.mentions("the reason", reasonFor(s, subConfig{Retry: never}, failingWith(nil)), "decode")
	})},
	{calls, "TypedCallGetsAResultOrARemoteError", func(s *scene) {
		c := s.connect()
		server := c.handle(subConfig{Queue: s.queue("q")}, messaging.Serve(func(_ context.Context, o order, _ *messaging.Delivery) (order, error) {
			if o.Count == 0 {
				return order{}, errBoom
			}
			return order{o.Item, o.Count + 1}, nil
		}))
		rpc, to := c.caller(messaging.RPCConfig{}).rpc, message{Queue: server.Queue()}
		got, err := messaging.Call[order](s.ctx, rpc, to, order{"tea", 1})
		s.ok("Call", err)
		s.equal("the reply", got, order{"tea", 2})
		s.equal("the handler's error", s.remoteError(errOf(messaging.Call[order](s.ctx, rpc, to, order{}))).Message, "boom")
		s.equal("the Code for a bad body", s.remoteError(errOf(messaging.Call[order](s.ctx, rpc, to, "tea"))).Code, "bad_request")
	}},
}

func (s *scene) connectWithMiddleware(middleware ...messaging.Middleware) *peer {
	s.t.Helper()
	return s.connectWithin(s.ctx, func(cfg *transport.Config) { cfg.Middleware = middleware })
}

// stamping notes each step, and adds its name to the header "path" of what
// goes out.
func stamping(name string, steps *feed[string]) messaging.Middleware {
	stamp := func(m *message) {
		headers := map[string]string{}
		maps.Copy(headers, m.Headers)
		headers["path"] += "/" + name
		m.Headers = headers
	}
	return messaging.Middleware{
		Publish: func(_ messaging.Endpoint, next messaging.PublishFunc) messaging.PublishFunc {
			return func(ctx context.Context, msgs ...message) error {
				steps.add("publish " + name)
				stamp(&msgs[0])
				return next(ctx, msgs...)
			}
		},
		Handle: func(_ messaging.Endpoint, next messaging.Handler) messaging.Handler {
			return func(ctx context.Context, d *delivery) (status, error) {
				steps.add("handle " + name)
				return next(ctx, d)
			}
		},
		Call: func(_ messaging.Endpoint, next messaging.CallFunc) messaging.CallFunc {
			return func(ctx context.Context, req message) (message, error) {
				steps.add("call " + name)
				stamp(&req)
				return next(ctx, req)
			}
		},
	}
}

func failingWith(err error) messaging.Handler {
	return messaging.Handle(func(context.Context, order, *delivery) error { return err })
}

// textCodec spells a number in angle brackets, which is not JSON.
type textCodec struct{}

func (textCodec) ContentType() string           { return "text/plain" }
func (textCodec) Marshal(v any) ([]byte, error) { return fmt.Appendf(nil, "<%d>", v), nil }
func (textCodec) Unmarshal(body []byte, v any) error {
	return errOf(fmt.Sscanf(string(body), "<%d>", v))
}
