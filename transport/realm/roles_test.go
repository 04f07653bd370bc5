package realm_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/server"
)

// A bareLink is the driver with none of Ferry's checks in front of it.
type bareLink struct {
	driver.Link
	driver.Admin
	t *testing.T
}

type deaf struct{}

func (deaf) Blocked(string) {}
func (deaf) Warn(error)     {}
func (deaf) Ready()         {}
func (deaf) Ended(error)    {}

func connect(t *testing.T, url string) bareLink {
	t.Helper()
	connector := must[driver.Connector](t)(transport.Config{URL: url}.Connector())
	l := must[driver.Link](t)(connector.Connect(t.Context(), deaf{}))
	t.Cleanup(func() { _ = l.Close(context.Background()) })
	return bareLink{l, l.(driver.Admin), t}
}

func (l bareLink) send(mode driver.Mode, m messaging.Message) error {
	m.ID = "id"
	return l.Send(l.t.Context(), &driver.Batch{Mode: mode, Messages: []driver.Outbound{{Message: m}}})
}

func (l bareLink) consume(kind driver.Kind, queue, pattern string) (driver.Stream, error) {
	return l.Consume(l.t.Context(), driver.Source{Kind: kind, Queue: queue, Pattern: pattern, Prefetch: 1}, deaf{})
}

// stock makes a queue with one ready message and one dead letter.
func (l bareLink) stock(queue string) {
	ctx := l.t.Context()
	must[string](l.t)(l.Declare(ctx, queues(queue)))
	for range 2 {
		check(l.t, l.send(driver.Confirm, messaging.Message{Queue: queue}))
	}
	var in driver.Inbound
	s := must[driver.Settler](l.t)(l.Get(ctx, queue, &in))
	s.Settle(driver.Settlement{Tag: in.Tag, Outcome: driver.Dead})
	check(l.t, s.Close(ctx))
}

func (l bareLink) wantUntouched(queue string) {
	l.t.Helper()
	if info, err := l.Inspect(l.t.Context(), queue); err != nil || info != (messaging.QueueInfo{Messages: 1, DeadLetters: 1}) {
		l.t.Errorf("queue %q is now %+v, %v", queue, info, err)
	}
}

func errOf[T any](_ T, err error) error { return err }

const (
	producers = "producer both manager admin"
	consumers = "consumer both manager admin"
	managers  = "manager admin"
	everyone  = "producer consumer both manager admin"
)

// Each operation gets the name of a stocked queue, and of someone's reply queue.
var operations = []struct {
	name, allowed string
	prefix        string // of the stocked queue's name
	do            func(ctx context.Context, l bareLink, queue, replies string) error
}{
	{"publish to a queue", producers, "", func(_ context.Context, l bareLink, q, _ string) error {
		return l.send(driver.Confirm, messaging.Message{Queue: q})
	}},
	{"publish to a topic", producers, "", func(_ context.Context, l bareLink, q, _ string) error {
		return l.send(driver.Confirm, messaging.Message{Topic: q})
	}},
	{"publish unconfirmed", producers, "", func(_ context.Context, l bareLink, q, _ string) error {
		return l.send(driver.NoConfirm, messaging.Message{Queue: q})
	}},
	{"answer a call", everyone, "", func(_ context.Context, l bareLink, _, replies string) error {
		return l.send(driver.Confirm, messaging.Message{Queue: replies})
	}},
	{"open a reply queue", producers, "", func(_ context.Context, l bareLink, _, _ string) error {
		return errOf(l.consume(driver.Replies, "", ""))
	}},
	{"consume", consumers, "", func(_ context.Context, l bareLink, q, _ string) error {
		return errOf(l.consume(driver.Durable, q, "#"))
	}},
	{"consume a temporary queue", consumers, "", func(_ context.Context, l bareLink, q, _ string) error {
		return errOf(l.consume(driver.Temporary, q+".new", "#"))
	}},
	{"consume an existing queue", consumers, "", func(_ context.Context, l bareLink, q, _ string) error {
		return errOf(l.consume(driver.Existing, q, ""))
	}},
	{"get", consumers, "", func(ctx context.Context, l bareLink, q, _ string) error {
		return errOf(l.Get(ctx, q, new(driver.Inbound)))
	}},
	{"declare", everyone, "", func(ctx context.Context, l bareLink, q, _ string) error {
		return errOf(l.Declare(ctx, queues(q)))
	}},
	{"declare a forwarding queue", "both manager admin", "", func(ctx context.Context, l bareLink, q, _ string) error {
		args := map[string]any{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": q}
		return errOf(l.Declare(ctx, messaging.Topology{Queues: []messaging.Queue{{Name: q + ".new", Arguments: args}}}))
	}},
	{"claim a producer's name", producers, "", func(ctx context.Context, l bareLink, q, _ string) error {
		return errOf(l.Claim(ctx, messaging.RoleProducer, q))
	}},
	{"claim a consumer's name", consumers, "", func(ctx context.Context, l bareLink, q, _ string) error {
		return errOf(l.Claim(ctx, messaging.RoleConsumer, q))
	}},
	{"watch", everyone, "", func(ctx context.Context, l bareLink, q, _ string) error {
		return errOf(l.Watch(ctx, messaging.RoleConsumer, q, func(bool) {}))
	}},
	{"flush", everyone, "", func(ctx context.Context, l bareLink, _, _ string) error { return l.Flush(ctx) }},
	{"inspect", everyone, "", func(ctx context.Context, l bareLink, q, _ string) error { return errOf(l.Inspect(ctx, q)) }},
	{"list dead letters", consumers, "", func(ctx context.Context, l bareLink, q, _ string) error {
		return errOf(l.DeadLetters(ctx, q, 0))
	}},
	{"remove a subscription", consumers, "ferry.durable.", func(ctx context.Context, l bareLink, q, _ string) error {
		return l.Remove(ctx, driver.Source{Queue: q})
	}},
	{"remove a group's queue", managers, "ferry.group.", func(ctx context.Context, l bareLink, q, _ string) error {
		return l.Remove(ctx, driver.Source{Queue: q})
	}},
	{"replay", managers, "", func(ctx context.Context, l bareLink, q, _ string) error { return errOf(l.Replay(ctx, q)) }},
	{"discard", managers, "", func(ctx context.Context, l bareLink, q, _ string) error { return errOf(l.Discard(ctx, q)) }},
	{"purge", managers, "", func(ctx context.Context, l bareLink, q, _ string) error { return errOf(l.Purge(ctx, q)) }},
	{"delete a queue", managers, "", func(ctx context.Context, l bareLink, q, _ string) error { return l.DeleteQueue(ctx, q) }},
}

// serveRoles has a token "REALM-ROLE" for each role in the realms a and b.
func serveRoles(t *testing.T) *node {
	auth := server.Auth{Enabled: true, Tokens: []server.Token{{Token: "root", Realm: "*", Role: server.RoleAdmin}}}
	for _, realm := range []string{"a", "b"} {
		for role := range strings.FieldsSeq(everyone) {
			auth.Tokens = append(auth.Tokens, server.Token{Token: realm + "-" + role, Realm: realm, Role: server.Role(role)})
		}
	}
	return serve(t, server.Config{Auth: auth})
}

func TestEveryRoleAgainstEveryOperation(t *testing.T) {
	t.Parallel()
	n := serveRoles(t)
	owner := connect(t, n.urlAs("root")+"/a")
	replies := must[driver.Stream](t)(owner.consume(driver.Replies, "", "")).Queue()
	for role := range strings.FieldsSeq(everyone) {
		for _, op := range operations {
			queue := op.prefix + role + " " + op.name
			owner.stock(queue)
			l := connect(t, n.urlAs("a-"+role))
			err := op.do(t.Context(), l, queue, replies)
			if slices.Contains(strings.Fields(op.allowed), role) {
				if err != nil {
					t.Errorf("a %s cannot %s: %v", role, op.name, err)
				}
			} else if owner.wantUntouched(queue); !errors.Is(err, messaging.ErrUnauthorized) {
				t.Errorf("a %s tries to %s and gets %v, want ErrUnauthorized", role, op.name, err)
			}
			check(t, l.Close(t.Context()))
		}
	}
}

func TestNoRoleReachesAnotherRealm(t *testing.T) {
	t.Parallel()
	n := serveRoles(t)
	owner := connect(t, n.urlAs("a-manager"))
	replies := must[driver.Stream](t)(owner.consume(driver.Replies, "", ""))
	topics := must[driver.Stream](t)(owner.consume(driver.Temporary, "every topic", "#"))
	for role := range strings.FieldsSeq(everyone) {
		wantErr(t, errOf(transport.Open(t.Context(), n.urlAs("b-"+role)+"/a")), messaging.ErrUnauthorized)
		for _, op := range operations {
			queue := op.prefix + role + " " + op.name
			owner.stock(queue)
			must[func(context.Context) error](t)(owner.Claim(t.Context(), messaging.RoleConsumer, queue))
			l := connect(t, n.urlAs("b-"+role))
			var online bool
			must[func()](t)(l.Watch(t.Context(), messaging.RoleConsumer, queue, func(is bool) { online = is }))()
			if online || !errors.Is(errOf(l.Inspect(t.Context(), queue)), messaging.ErrNotFound) {
				t.Errorf("a %s sees another realm's name or queue", role)
			}
			if err := op.do(t.Context(), l, queue, replies.Queue()); errors.Is(err, messaging.ErrNameTaken) {
				t.Errorf("a %s tries to %s and meets another realm's name", role, op.name)
			}
			check(t, l.Flush(t.Context()))
			owner.wantUntouched(queue)
			check(t, l.Close(t.Context()))
		}
	}
	for _, s := range []driver.Stream{replies, topics} {
		if check(t, s.Cancel(t.Context())); s.Next(new(driver.Inbound)) {
			t.Errorf("queue %q got a message from another realm", s.Queue())
		}
	}
}

func TestNarrowRolesCanCallAndServe(t *testing.T) {
	t.Parallel()
	n := serveRoles(t)
	worker := open(t, n.urlAs("a-consumer"))
	worker.subscribe("worker", messaging.SubscriptionConfig{Queue: "echo"}, echo)
	own := worker.subscribe("reader", messaging.SubscriptionConfig{Topic: "news", Durable: true}, echo)
	check(t, own.Unsubscribe(t.Context()))
	check(t, worker.subscribe("", messaging.SubscriptionConfig{Topic: "news"}, echo).Close(t.Context()))

	rpc := must[messaging.RPC](t)(open(t, n.urlAs("a-producer")).RPC(t.Context(), messaging.RPCConfig{Name: "caller"}))
	if reply, err := rpc.Call(t.Context(), messaging.Message{Queue: "echo", Body: []byte("hi")}); err != nil || string(reply.Body) != "hi" {
		t.Errorf("got %q, %v", reply.Body, err)
	}
}

func TestConsumerCannotPublishByWayOfReplies(t *testing.T) {
	t.Parallel()
	n := serveRoles(t)
	owner, l := connect(t, n.urlAs("a-manager")), connect(t, n.urlAs("a-consumer"))
	for _, queue := range []string{"jobs", "ferry.replies.lookalike"} {
		owner.stock(queue)
		check(t, l.send(driver.Reply, messaging.Message{Queue: queue})) // a Reply hears of no refusal
		check(t, l.Flush(t.Context()))
		owner.wantUntouched(queue)
	}
	replies := must[driver.Stream](t)(owner.consume(driver.Replies, "", "")).Queue()
	wantErr(t, errOf(l.consume(driver.Existing, replies, "")), messaging.ErrNameTaken)
}
