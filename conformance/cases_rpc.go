package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

var rpcCases = []testCase{
	{calls, "CallCarriesRequestAndReply", func(s *scene) {
		answer := message{Body: []byte("pong"), ContentType: "text/plain", Type: "answer", Headers: map[string]string{"k": "reply"}}
		server := s.connect().handle(subConfig{Queue: s.queue("q")}, func(ctx context.Context, d *delivery) (status, error) {
			return messaging.Ack, d.Reply(ctx, answer)
		})
		client := s.connect().caller(messaging.RPCConfig{Name: s.name("client")})
		reply, err := client.rpc.Call(s.ctx, message{Queue: server.Queue(), Body: []byte("ping"), Headers: map[string]string{"k": "request"}})
		s.ok("Call", err)
		s.sameMessage(message{Body: reply.Body, ContentType: reply.ContentType, Type: reply.Type, Headers: reply.Headers}, answer)
		request := server.one("ping")
		s.equal("the request's From", request.From, s.name("client"))
		s.equal("the request's Headers", request.Headers, map[string]string{"k": "request"})
		s.equal("the reply's CorrelationID", reply.CorrelationID, request.CorrelationID)
	}},
	{calls, "CallReachesATopic", func(s *scene) {
		c := s.connect()
		c.handle(subConfig{Topic: s.topic("+"), Group: "g"}, echo)
		s.ok("Call", c.caller(messaging.RPCConfig{}).echoes(onTopic(s.topic("a"), "a")))
	}},
	{calls, "CallReachesAnExchange", withExchanges(func(s *scene) {
		c := s.connect()
		c.handle(unnamedQueueOn(s.exchange("x")), echo)
		s.ok("Call", c.caller(messaging.RPCConfig{}).echoes(onExchange(s.exchange("x"), "k", "a")))
	})},
	{calls, "CallReachesAnExistingQueue", func(s *scene) {
		c := s.connect()
		server := c.handle(subConfig{Queue: c.newQueue(), Existing: true}, echo)
		s.ok("Call", c.caller(messaging.RPCConfig{}).echoes(onQueue(server.Queue(), "a")))
	}},
	{calls, "CallWaitsForItsServer", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		call := c.caller(messaging.RPCConfig{}).start(onQueue(queue, "a"))
		s.connect().handle(subConfig{Queue: queue}, echo)
		call.succeeds()
	}},
	{calls, "ConcurrentCallsOfSeveralClientsGetTheirOwnReplies", func(s *scene) {
		c := s.connect()
		server := c.handle(subConfig{Queue: s.queue("q"), Concurrency: 8}, echo)
		clients := []caller{c.caller(messaging.RPCConfig{}), c.caller(messaging.RPCConfig{}), s.connect().caller(messaging.RPCConfig{})}
		s.startEach("Call", 90, func(i int) error {
			return clients[i%len(clients)].echoes(message{Queue: server.Queue(), ID: "same", Body: fmt.Append(nil, i)})
		}).succeeds()
	}},
	{calls, "RepliesMayComeLaterAndInAnyOrder", func(s *scene) {
		c := s.connect()
		server, client := c.hold(subConfig{Queue: s.queue("q")}), c.caller(messaging.RPCConfig{})
		first, second := client.start(onQueue(server.Queue(), "a")), client.start(onQueue(server.Queue(), "b"))
		requests := server.expectAnyOrder("a", "b")
		requests[1].echo()
		second.succeeds()
		first.stillWaits()
		requests[0].echo()
		first.succeeds()
	}},
	{calls, "CallTakesTheFirstOfSeveralServersReplies", func(s *scene) {
		c := s.connect()
		c.handle(subConfig{Topic: s.topic("a")}, echo)
		c.handle(subConfig{Topic: s.topic("+")}, echo)
		client := c.caller(messaging.RPCConfig{})
		for _, body := range numbered("m", 5) {
			s.ok("Call", client.echoes(onTopic(s.topic("a"), body)))
		}
	}},
	{calls, "MissingQueueIsNoRouteAtOnce", func(s *scene) {
		s.connect().caller(messaging.RPCConfig{}).start(onQueue(s.name("missing"), "a")).fails(messaging.ErrNoRoute)
	}},
	{calls, "UnheardTopicIsNoRouteAtOnce", func(s *scene) {
		s.connect().caller(messaging.RPCConfig{}).start(onTopic(s.topic("a"), "a")).fails(messaging.ErrNoRoute)
	}},
	{calls, "InvalidRequestIsRefused", func(s *scene) {
		s.connect().caller(messaging.RPCConfig{}).start(message{}).fails(messaging.ErrInvalid)
	}},
	{calls, "HandlersErrorIsARemoteError", func(s *scene) {
		s.equal("the error", remoteFailure(s, 0, always(messaging.Ack, errBoom)), messaging.RemoteError{Code: "error", Message: "boom"})
	}},
	{calls, "HandlerMayChooseTheCode", func(s *scene) {
		chosen := messaging.RemoteError{Code: "sold_out", Message: "ü 世界\n"}
		s.equal("the error", remoteFailure(s, 0, always(messaging.Drop, fmt.Errorf("wrapped: %w", &chosen))), chosen)
	}},
	{calls, "PanicIsARemoteError", func(s *scene) { s.equal("Code", remoteFailure(s, 0, panics).Code, "panic") }},
	{calls, "AckTimeoutIsARemoteError", func(s *scene) { s.equal("Code", remoteFailure(s, brief, acksWhenCancelled).Code, "timeout") }},
	{calls, "RequeueIsARemoteError", func(s *scene) {
		s.equal("Code", remoteFailure(s, 0, always(messaging.Requeue, nil)).Code, "rejected")
	}},
	{calls, "AckWithNoReplySendsAnEmptyOne", func(s *scene) {
		c := s.connect()
		server := c.subscribe(subConfig{Queue: s.queue("q")})
		reply, err := c.caller(messaging.RPCConfig{}).rpc.Call(s.ctx, onQueue(server.Queue(), "a"))
		s.ok("Call", err)
		s.equal("the reply", string(reply.Body), "")
	}},
	{calls, "CallTakesOneReply", func(s *scene) {
		c := s.connect()
		server := c.hold(subConfig{Queue: s.queue("q")})
		call := c.caller(messaging.RPCConfig{}).start(onQueue(server.Queue(), "a"))
		request := server.one("a")
		s.ok("Reply", request.Reply(s.ctx, message{Body: request.Body}))
		s.equal("a second Reply fails", request.Reply(s.ctx, message{}) != nil, true)
		call.succeeds()
	}},
	{calls, "OrdinaryMessageWithReplyToIsRetriedAndNotAnswered", func(s *scene) {
		c := s.connect()
		answers := c.subscribe(subConfig{Queue: s.queue("answers")})
		tp := c.handle(subConfig{Queue: s.queue("q"), Retry: soon}, atFirst(always(messaging.Ack, errBoom)))
		c.send(message{Queue: tp.Queue(), Body: []byte("a"), ReplyTo: answers.Queue(), CorrelationID: "1"})
		tp.attempt("a", 1)
		tp.attempt("a", 2)
		tp.close()
		c.expectNoMore(answers)
	}},
	{calls, "OrdinaryMessageMayBeAnswered", func(s *scene) {
		c := s.connect()
		answers, tp := c.subscribe(subConfig{Queue: s.queue("answers")}), c.handle(subConfig{Queue: s.queue("q")}, echo)
		c.send(message{Queue: tp.Queue(), Body: []byte("a"), ReplyTo: answers.Queue(), CorrelationID: "1"})
		s.equal("CorrelationID", answers.one("a").CorrelationID, "1")
	}},
	{calls, "ReplyNeedsAReplyTo", func(s *scene) {
		c := s.connect()
		a := c.hold(subConfig{Queue: c.newQueue("a")}).one("a")
		s.fails("Reply", a.Reply(s.ctx, message{}), messaging.ErrInvalid)
	}},
	{calls, "RequestPastItsDeadlineIsNotRun", func(s *scene) {
		c := s.connect()
		queue := c.newQueue()
		s.fails("Call", errOf(c.caller(messaging.RPCConfig{}).rpc.Call(s.briefly(), onQueue(queue, "late"))), context.DeadlineExceeded)
		outlast(0)
		c.expectEmpty(queue)
	}},
	{calls, "TimeoutBoundsACallWithNoDeadline", func(s *scene) {
		c := s.connect()
		client, queue := c.caller(messaging.RPCConfig{Timeout: brief}), c.newQueue()
		began := time.Now()
		s.start("Call", func() error { return errOf(client.rpc.Call(context.Background(), onQueue(queue, "a"))) }).fails(context.DeadlineExceeded)
		s.atLeast("the time that the call got", time.Since(began), brief)
	}},
	{calls, "HandlerHasTheCallersDeadline", func(s *scene) {
		c := s.connect()
		server := c.hold(subConfig{Queue: s.queue("q")})
		c.caller(messaging.RPCConfig{Timeout: time.Hour}).start(onQueue(server.Queue(), "a"))
		want, _ := s.ctx.Deadline()
		if got, _ := server.one("a").ctx.Deadline(); got.Sub(want).Abs() > s.patience {
			s.fatalf("the handler's deadline is %v; want about %v", got, want)
		}
	}},
	{calls, "LateReplyReachesNoOtherCall", func(s *scene) {
		c, impatient := s.connect(), s.gate()
		server, client := c.hold(subConfig{Queue: s.queue("q")}), c.caller(messaging.RPCConfig{})
		abandoned := s.start("Call", func() error { return errOf(client.rpc.Call(impatient.ctx, onQueue(server.Queue(), "a"))) })
		late := server.one("a")
		impatient.open()
		abandoned.fails(context.Canceled)
		next := client.start(onQueue(server.Queue(), "b"))
		request := server.one("b")
		late.echo()
		request.echo()
		next.succeeds()
	}},
	{calls, "VanishedCallerDoesNotHurtTheServer", func(s *scene) {
		c, lost := s.connect(), s.connect()
		server := c.hold(subConfig{Queue: s.queue("q")})
		lost.caller(messaging.RPCConfig{}).start(onQueue(server.Queue(), "a"))
		orphan := server.one("a")
		lost.close()
		_ = orphan.Reply(s.ctx, message{}) // it may or may not be told
		orphan.ack()
		call := c.caller(messaging.RPCConfig{}).start(onQueue(server.Queue(), "b"))
		server.one("b").echo()
		call.succeeds()
	}},
	{calls, "CallersLostLinkEndsOrCompletesTheCall", func(s *scene) {
		c := s.connect()
		server, client := s.connect().hold(subConfig{Queue: s.queue("q")}), c.caller(messaging.RPCConfig{})
		call := client.start(onQueue(server.Queue(), "a"))
		request := server.one("a")
		c.bounce()
		_ = request.Reply(s.ctx, message{Body: request.Body}) // its queue may be gone
		request.ack()
		if err := call.result(); err != nil {
			s.fails("the call whose link dropped", err, messaging.ErrUnconfirmed)
		}
		call = client.start(onQueue(server.Queue(), "b"))
		server.await("b")[0].echo()
		call.succeeds()
	}},
	{calls, "LostServersCallGoesToAnother", func(s *scene) {
		c, lost := s.connect(), s.connect()
		server := lost.hold(subConfig{Queue: s.queue("q")})
		call := c.caller(messaging.RPCConfig{}).start(onQueue(server.Queue(), "a"))
		server.expect("a")
		lost.crash()
		c.handle(subConfig{Queue: server.Queue()}, echo)
		call.succeeds()
	}},
	{calls, "CallWaitsForTheLink", func(s *scene) {
		c := s.connect()
		server, client := s.connect().handle(subConfig{Queue: s.queue("q")}, echo), c.caller(messaging.RPCConfig{})
		c.goDown()
		call := client.start(onQueue(server.Queue(), "a"))
		c.event(messaging.EventConnectFailed)
		c.comeBack()
		call.succeeds()
	}},
	{calls, "HandlerMayMakeACall", func(s *scene) {
		c := s.connect()
		inner, client := c.handle(subConfig{Queue: s.queue("inner")}, echo), c.caller(messaging.RPCConfig{})
		outer := c.handle(subConfig{Queue: s.queue("outer")}, func(ctx context.Context, d *delivery) (status, error) {
			reply, err := client.rpc.Call(ctx, message{Queue: inner.Queue(), Body: d.Body})
			if err != nil {
				return messaging.Drop, err
			}
			return messaging.Ack, d.Reply(ctx, message{Body: reply.Body})
		})
		s.ok("Call", client.echoes(onQueue(outer.Queue(), "a")))
	}},
	{calls, "CloseEndsOneClientsCalls", func(s *scene) {
		c := s.connect()
		server, closing, staying := c.hold(subConfig{Queue: s.queue("q")}), c.caller(messaging.RPCConfig{}), c.caller(messaging.RPCConfig{})
		ended, spared := closing.start(onQueue(server.Queue(), "a")), staying.start(onQueue(server.Queue(), "b"))
		requests := server.expectAnyOrder("a", "b")
		s.ok("Close", closing.rpc.Close(s.ctx))
		ended.fails(messaging.ErrClosed)
		closing.start(onQueue(server.Queue(), "c")).fails(messaging.ErrClosed)
		requests[1].echo()
		spared.succeeds()
	}},
	{calls, "RequestsTTLDoesNotBoundItsHandler", func(s *scene) {
		c := s.connect()
		server, client := c.hold(subConfig{Queue: s.queue("q")}), c.caller(messaging.RPCConfig{})
		for ttl := 10 * brief; ttl < s.patience; ttl *= 2 { // a slow broker may let one expire
			body := fmt.Sprint("lives ", ttl)
			call := client.start(message{Queue: server.Queue(), Body: []byte(body), TTL: ttl})
			if outlast(2 * ttl); slices.Contains(server.seen(), body) {
				request := server.await(body)[0]
				s.ok("the handler's context", request.ctx.Err())
				request.echo()
				call.succeeds()
				return
			}
		}
		s.fatalf("no request with a TTL below %v arrived", s.patience)
	}},
}

// A caller is an RPC client of a server that echoes.
type caller struct {
	s   *scene
	rpc messaging.RPC
}

func (p *peer) caller(cfg messaging.RPCConfig) caller {
	p.s.t.Helper()
	rpc, err := p.conn.RPC(p.s.ctx, cfg)
	p.s.ok("RPC", err)
	return caller{p.s, rpc}
}

// echoes makes a call, from any goroutine, whose reply must have its body.
func (c caller) echoes(req message) error {
	reply, err := c.rpc.Call(c.s.ctx, req)
	if err == nil && string(reply.Body) != string(req.Body) {
		return fmt.Errorf("the request %q got the reply %q", req.Body, reply.Body)
	}
	return err
}

func (c caller) start(req message) *task {
	return c.s.start("Call", func() error { return c.echoes(req) })
}

func echo(ctx context.Context, d *delivery) (status, error) {
	return messaging.Ack, d.Reply(ctx, message{Body: d.Body})
}

// echo answers a Pending request.
func (a arrival) echo() {
	a.s.t.Helper()
	a.s.ok("Reply", a.Reply(a.s.ctx, message{Body: a.Body}))
	a.ack()
}

// remoteFailure returns the error of a call that h serves, which must not be
// retried.
func remoteFailure(s *scene, ackTimeout time.Duration, h messaging.Handler) messaging.RemoteError {
	s.t.Helper()
	c := s.connect()
	server := c.handle(subConfig{Queue: s.queue("q"), Retry: soon, AckTimeout: ackTimeout}, h)
	remote := s.remoteError(c.caller(messaging.RPCConfig{}).start(onQueue(server.Queue(), "a")).result())
	server.close()
	c.expectNoRetry(c.hold(subConfig{Queue: server.Queue(), Retry: soon}))
	s.equal("the requests handled", server.seen(), []string{"a"})
	return remote
}

func (s *scene) remoteError(err error) messaging.RemoteError {
	s.t.Helper()
	remote, ok := errors.AsType[*messaging.RemoteError](err)
	if !ok {
		s.fatalf("Call gave the error %v; want a RemoteError", err)
	}
	return *remote
}
