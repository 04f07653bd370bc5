package manage_test

import (
	"context"
	"errors"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/realm"
	"github.com/ferrymq/ferry/transport/realm/manage"
	"github.com/ferrymq/ferry/transport/realm/server"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type fixture struct {
	*testing.T
	host string
}

func start(t *testing.T) fixture {
	t.Parallel()
	s, err := server.New(server.Config{InMemory: true, Auth: server.Auth{
		Enabled: true,
		Tokens:  []server.Token{{Token: "admin-secret", Realm: "*", Role: server.RoleAdmin}},
		Realms:  map[string]server.Realm{"acme": {Key: "old", ManagerKey: "manager-secret"}},
	}})
	f := fixture{T: t}
	f.want(nil, err)
	web := httptest.NewServer(s)
	t.Cleanup(func() {
		f.want(nil, s.Shutdown(context.Background()))
		web.Close()
	})
	f.host = web.Listener.Addr().String()
	return f
}

func (f fixture) want(want, err error) {
	f.Helper()
	if !errors.Is(err, want) || err != nil && strings.Contains(err.Error(), "-secret") {
		f.Fatalf("got %v, want %v", err, want)
	}
}

func (f fixture) client(secret string) *manage.Client {
	c, err := manage.New(manage.Config{URL: " REALM://" + f.host + "/acme\n", Secret: secret})
	f.want(nil, err)
	return c
}

func (f fixture) open(token, query string) error {
	conn, err := transport.Open(f.Context(), "realm://"+token+"@"+f.host+"/acme"+query)
	if err != nil {
		return err
	}
	return conn.Close(f.Context())
}

func TestRequestAndDecide(t *testing.T) {
	f, ctx := start(t), t.Context()
	manager := f.client("manager-secret")
	var tickets []*manage.Ticket
	for _, id := range []string{"good", "bad"} {
		ticket, err := f.client("").Ask(ctx, manage.Holder{ClientID: id}, map[string]int{"ticket": 1})
		f.want(nil, err)
		defer ticket.Close()
		tickets = append(tickets, ticket)
	}
	pending, err := manager.Pending(ctx)
	if err != nil || len(pending) != 2 || pending[0].ID != tickets[0].ID || pending[1].ClientID != "bad" || string(pending[0].Challenge) != `{"ticket":1}` {
		t.Fatalf("pending: %+v, %v", pending, err)
	}
	_, err = manager.Approve(ctx, tickets[0].ID, "consumer")
	f.want(nil, err)
	_, err = manager.Reject(ctx, tickets[1].ID, "who <is> this?")
	f.want(nil, err)
	_, err = manager.Approve(ctx, tickets[1].ID, "")
	f.want(messaging.ErrNotFound, err)

	if role, err := tickets[0].Wait(ctx); role != "consumer" {
		t.Errorf("approved as %q, %v", role, err)
	}
	if _, err := tickets[1].Wait(ctx); !errors.Is(err, messaging.ErrUnauthorized) || !strings.Contains(err.Error(), "who <is> this?") {
		t.Errorf("rejected with %v", err)
	}
	f.want(nil, f.open(tickets[0].Token, ""))
	f.want(messaging.ErrUnauthorized, f.open(tickets[1].Token, ""))
}

func TestIssueAndRevoke(t *testing.T) {
	f, ctx := start(t), t.Context()
	admin := f.client("admin-secret")
	issued, err := f.client("manager-secret").Issue(ctx, manage.Holder{Role: "producer", ClientID: "till"})
	f.want(nil, err)
	signed, err := manage.SignJWT("manager-secret", "acme", "", time.Hour)
	f.want(nil, err)
	if tokens, err := admin.Tokens(ctx); len(tokens) != 1 || tokens[0].Holder != (manage.Holder{Role: "producer", ClientID: "till"}) {
		t.Fatalf("tokens: %+v, %v", tokens, err)
	}
	for token, revocation := range map[string]manage.Revocation{issued: {ClientID: "till"}, signed: {Token: signed}} {
		f.want(nil, f.open(token, ""))
		f.want(nil, admin.Revoke(ctx, revocation))
		f.want(messaging.ErrUnauthorized, f.open(token, ""))
	}
	f.want(messaging.ErrNotFound, admin.Revoke(ctx, manage.Revocation{ClientID: "till"}))
	f.want(messaging.ErrInvalid, admin.Revoke(ctx, manage.Revocation{}))
}

func TestSetKey(t *testing.T) {
	f := start(t)
	for _, secret := range []string{"", "wrong-secret"} {
		f.want(messaging.ErrUnauthorized, f.client(secret).SetKey(t.Context(), "new"))
	}
	f.want(nil, f.client("manager-secret").SetKey(t.Context(), "new"))
	f.want(messaging.ErrUnauthorized, f.open("", "?role=consumer&key=old"))
	f.want(nil, f.open("", "?role=consumer&key=new"))
}
