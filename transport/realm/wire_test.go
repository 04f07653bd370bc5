package realm_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/endpoint"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
	"github.com/ferrymq/ferry/transport/realm/server"
)

// A rawClient sends frames that the driver never would.
type rawClient struct {
	t      *testing.T
	socket *endpoint.Socket
	unread []byte
}

func dialRaw(t *testing.T, n *node) *rawClient {
	t.Helper()
	e := must[*endpoint.Endpoint](t)(endpoint.Parse(n.url(), driver.Options{}))
	c := &rawClient{t: t, socket: must[*endpoint.Socket](t)(e.Dial(t.Context(), ext.Subprotocol))}
	t.Cleanup(func() { _ = c.socket.CloseNow() })
	c.socket.SetReadLimit(ext.MaxMessageSize)
	c.await(ext.TypeGreeting)
	return c
}

func admitRaw(t *testing.T, n *node) *rawClient {
	t.Helper()
	c := dialRaw(t, n)
	c.write(frame(ext.TypeHello, 0, &ext.Hello{Heartbeat: time.Minute}))
	c.await(ext.TypeWelcome)
	return c
}

func frame(t ext.Type, id uint64, body ext.Body) []byte { return ext.Append(nil, t, id, body) }

func publishFrame(id uint64, msgs ...messaging.Message) []byte {
	b := ext.BeginPublish(nil, id, false)
	for _, m := range msgs {
		b = ext.AppendRecord(b, &driver.Outbound{Message: m}, "")
	}
	return ext.End(b, 0)
}

func (c *rawClient) write(frames ...[]byte) {
	c.t.Helper()
	check(c.t, c.socket.Write(c.t.Context(), websocket.MessageBinary, slices.Concat(frames...)))
}

// await skips to the next frame of one of the types.
func (c *rawClient) await(types ...ext.Type) ext.Frame {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), patience)
	defer cancel()
	for {
		f := must[ext.Frame](c.t)(ext.Split(c.unread, ext.MaxFrameSize))
		if c.unread = c.unread[f.Size:]; slices.Contains(types, f.Type) {
			return f
		}
		if f.Size == 0 {
			_, message, err := c.socket.Read(ctx)
			if err != nil {
				c.t.Fatalf("awaiting a frame of type %v: %v", types, err)
			}
			c.unread = append(c.unread, message...)
		}
	}
}

func (c *rawClient) awaitError(t ext.Type) error {
	c.t.Helper()
	failure := new(ext.Error)
	check(c.t, c.await(t).Decode(failure))
	return failure
}

func TestServerChecksRequests(t *testing.T) {
	t.Parallel()
	c := admitRaw(t, serve(t, server.Config{}))
	long := strings.Repeat("x", 256)
	for name, request := range map[string]struct {
		t    ext.Type
		body ext.Body
	}{
		"no prefetch":          {ext.TypeConsume, &ext.Source{Queue: "q"}},
		"huge prefetch":        {ext.TypeConsume, &ext.Source{Queue: "q", Prefetch: 1 << 16}},
		"no queue":             {ext.TypeConsume, &ext.Source{Prefetch: 1}},
		"long queue":           {ext.TypeConsume, &ext.Source{Queue: long, Prefetch: 1}},
		"bad pattern":          {ext.TypeConsume, &ext.Source{Queue: "q", Pattern: "a/#/b", Prefetch: 1}},
		"From with no pattern": {ext.TypeConsume, &ext.Source{Queue: "q", From: "f", Prefetch: 1}},
		"bad From":             {ext.TypeConsume, &ext.Source{Queue: "q", Pattern: "a", From: "\n", Prefetch: 1}},
		"named replies":        {ext.TypeConsume, &ext.Source{Kind: driver.Replies, Queue: "q", Prefetch: 1}},
		"bound replies":        {ext.TypeConsume, &ext.Source{Kind: driver.Replies, Pattern: "#", Prefetch: 1}},
		"bad declared name":    {ext.TypeDeclare, &ext.Queues{{Name: "\xff"}}},
		"long argument":        {ext.TypeDeclare, &ext.Queues{{Name: "q", Arguments: map[string]any{"a": long}}}},
		"unknown role":         {ext.TypeClaim, &ext.Name{Role: 3, Name: "n"}},
		"empty name":           {ext.TypeClaim, &ext.Name{Role: messaging.RoleConsumer}},
		"long watched name":    {ext.TypeWatch, &ext.Name{Role: messaging.RoleConsumer, Name: long}},
		"get from nowhere":     {ext.TypeGet, new(ext.Text)},
		"limited discard":      {ext.TypeDiscard, &ext.Selection{Queue: "q", Limit: 1}},
	} {
		c.write(frame(request.t, 1, request.body))
		failure := new(ext.Error)
		if f := c.await(ext.TypeResult, ext.TypeFailure); f.Type != ext.TypeFailure || f.Decode(failure) != nil || !errors.Is(failure, messaging.ErrInvalid) {
			t.Errorf("%s: got the frame %+v, want ErrInvalid", name, f)
		}
	}
}

func TestServerRefusesEachBadRecordAlone(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{Limits: server.Limits{MaxMessageSize: 100}})
	got := open(t, n.url()).collect("", messaging.SubscriptionConfig{Queue: "q", Topic: "#"})
	cases := []struct {
		m    messaging.Message
		want error
	}{
		{messaging.Message{Topic: "a/+"}, messaging.ErrInvalid},
		{messaging.Message{Queue: "q", ID: "first"}, nil},
		{messaging.Message{Queue: "missing"}, messaging.ErrNoRoute},
		{messaging.Message{Queue: "q\x00"}, messaging.ErrInvalid},
		{messaging.Message{}, messaging.ErrInvalid},
		{messaging.Message{Exchange: "amq.topic"}, messaging.ErrUnsupported},
		{messaging.Message{Queue: "q", Body: make([]byte, 101)}, messaging.ErrInvalid},
		{messaging.Message{Queue: "q", Headers: map[string]string{"ferry-to": "x"}}, messaging.ErrInvalid},
		{messaging.Message{Topic: "ferry-news", ID: "last"}, nil},
	}
	var msgs []messaging.Message
	for _, tc := range cases {
		msgs = append(msgs, tc.m)
	}
	c := admitRaw(t, n)
	c.write(publishFrame(1, msgs...))
	var refusals ext.Refusals
	check(t, c.await(ext.TypeRefused).Decode(&refusals))
	errs := make([]error, len(cases))
	for _, r := range refusals {
		errs[r.Index] = &r.Err
	}
	for i, tc := range cases {
		if !errors.Is(errs[i], tc.want) {
			t.Errorf("%+v: got %v, want %v", tc.m, errs[i], tc.want)
		}
	}
	if first, last := receive(t, got).ID, receive(t, got).ID; first != "first" || last != "last" {
		t.Errorf("%q and %q were delivered", first, last)
	}

	c.write(publishFrame(0, cases[0].m))
	wantErr(t, c.awaitError(ext.TypeWarning), messaging.ErrInvalid)
}

func TestProtocolViolationEndsTheLinkAndLosesNothing(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	settle := func(count int, s driver.Settlement) []byte {
		s.Tag = 1
		return frame(ext.TypeSettle, 1, &ext.Settle{Settlement: s, Count: count})
	}
	for name, bad := range map[string][]byte{
		"unknown type":         frame(200, 2, nil),
		"a server's frame":     frame(ext.TypeResult, 2, nil),
		"second hello":         frame(ext.TypeHello, 0, new(ext.Hello)),
		"request with no ID":   frame(ext.TypeFlush, 0, nil),
		"ID of a live handle":  frame(ext.TypeWatch, 1, &ext.Name{Role: messaging.RoleConsumer, Name: "n"}),
		"malformed body":       frame(ext.TypeConsume, 2, new(ext.Number(9))),
		"malformed scan":       frame(ext.TypeDeadLetters, 2, nil),
		"malformed publish":    frame(ext.TypePublish, 2, new(ext.Text("x"))),
		"oversized frame":      {byte(ext.TypePublish), 0xff, 0xff, 0xff, 0xff},
		"settling too many":    settle(2, driver.Settlement{}),
		"retry with no delay":  settle(1, driver.Settlement{Outcome: driver.Retry}),
		"reason is not UTF-8":  settle(1, driver.Settlement{Outcome: driver.Dead, Reason: "\xff"}),
		"credit it is not due": frame(ext.TypeCredit, 1, new(ext.Number(1<<40))),
	} {
		c := admitRaw(t, n)
		c.write(frame(ext.TypeConsume, 1, &ext.Source{Queue: name, Prefetch: 5}), publishFrame(0, messaging.Message{Queue: name}))
		c.await(ext.TypeDeliver)
		c.write(bad)
		if err := c.awaitError(ext.TypeClosing); !strings.Contains(err.Error(), "protocol violation") {
			t.Errorf("%s: closed with %v", name, err)
		}
		_ = c.socket.CloseNow()
		if d := receive(t, open(t, n.url()).collect("", messaging.SubscriptionConfig{Queue: name})); d.Attempt != 1 || !d.Redelivered {
			t.Errorf("%s: the message came back as %+v", name, d)
		}
	}
}

func TestNothingIsDoneBeforeHello(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{Limits: server.Limits{MaxBytesBeforeAuth: 1 << 10}})
	for name, first := range map[string][]byte{
		"a request":         frame(ext.TypeDeclare, 1, &ext.Queues{{Name: "q"}}),
		"a huge hello":      {byte(ext.TypeHello), 0, 0, 1, 0},
		"a short connector": frame(ext.TypeHello, 0, &ext.Hello{Connector: "1"}),
	} {
		c := dialRaw(t, n)
		if c.write(first); c.await(ext.TypeClosing, ext.TypeWelcome, ext.TypeResult).Type != ext.TypeClosing {
			t.Errorf("%s was accepted", name)
		}
	}
	wantErr(t, errOf(open(t, n.url()).Admin().Inspect(t.Context(), "q")), messaging.ErrNotFound)

	mute := dialRaw(t, serve(t, server.Config{Limits: server.Limits{AuthTimeout: 3 * time.Second}})) // it also bounds the upgrade
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if _, _, err := mute.socket.Read(ctx); !errors.Is(err, io.EOF) {
		t.Errorf("a client that says nothing got %v, want to be hung up on", err)
	}
}

// Each round sends a fair session with a few bytes changed, then a Flush. The
// server must answer that or close, and stay well.
func TestServerSurvivesMutatedSessions(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	session := [][]byte{
		frame(ext.TypeDeclare, 1, &ext.Queues{{Name: "p", MaxLength: 3, Arguments: map[string]any{"x-message-ttl": int64(9)}}}),
		frame(ext.TypeConsume, 2, &ext.Source{Queue: "q", Pattern: "a/#", Prefetch: 2}),
		frame(ext.TypeConsume, 3, &ext.Source{Kind: driver.Replies, Prefetch: 2}),
		publishFrame(4, messaging.Message{Queue: "p", Headers: map[string]string{"h": "v"}}, messaging.Message{Topic: "a/b", TTL: 5}),
		frame(ext.TypeGet, 5, new(ext.Text("p"))),
		frame(ext.TypeSettle, 5, &ext.Settle{Settlement: driver.Settlement{Tag: 1, Outcome: driver.Dead}, Count: 1}),
		frame(ext.TypeClaim, 6, &ext.Name{Role: messaging.RoleProducer, Name: "n"}),
		frame(ext.TypeWatch, 7, &ext.Name{Role: messaging.RoleProducer, Name: "n"}),
		frame(ext.TypeDeadLetters, 8, &ext.Selection{Queue: "p"}),
		frame(ext.TypeCancel, 9, new(ext.Number(2))),
		frame(ext.TypeCredit, 3, new(ext.Number(0))),
		frame(ext.TypeRelease, 10, new(ext.Number(6))),
		frame(ext.TypeReplay, 11, &ext.Selection{Queue: "p", IDs: []string{""}}),
		frame(ext.TypeDeleteQueue, 12, new(ext.Text("q"))),
	}
	const lastID = 1 << 40
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		frames := slices.Clone(session)
		for range 1 + random.IntN(3) {
			i := random.IntN(len(frames))
			frames[i] = slices.Clone(frames[i])
			if at := 4 + random.IntN(len(frames[i])-4); at == 4 { // the type, in place of the size
				frames[i][0] = byte(random.IntN(50))
			} else {
				frames[i][at] = byte(random.IntN(1 << random.IntN(9)))
			}
		}
		c := admitRaw(t, n)
		c.write(append(frames, frame(ext.TypeFlush, lastID, nil))...)
		if !slices.ContainsFunc(frames, func(f []byte) bool { return ext.Type(f[0]) == ext.TypeClosing }) {
			eventually(t, "the server finished", func() bool {
				f := c.await(ext.TypeResult, ext.TypeClosing)
				return f.ID == lastID || f.Type == ext.TypeClosing
			})
		}
		_ = c.socket.CloseNow()
	}
	c := open(t, n.url())
	got := c.collect("", messaging.SubscriptionConfig{Queue: "afterwards"})
	check(t, c.publisher(messaging.PublisherConfig{}).Publish(t.Context(), messaging.Message{Queue: "afterwards"}))
	receive(t, got)
}
