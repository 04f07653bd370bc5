package realm_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/golang-jwt/jwt/v5"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/realm/server"
)

func TestDriverLinksNoServerCode(t *testing.T) {
	t.Parallel()
	deps := string(must[[]byte](t)(exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()))
	if !strings.Contains(deps, "github.com/coder/websocket") {
		t.Fatalf("go list printed %q", deps)
	}
	for _, banned := range []string{"bbolt", "prometheus", "golang-jwt", "amqp091", "internal/broker", "internal/store", "realm/server"} {
		if strings.Contains(deps, banned) {
			t.Errorf("the driver depends on %s", banned)
		}
	}
}

// refusedAtOnce checks that Open gives up on its first attempt.
func refusedAtOnce(t *testing.T, cfg transport.Config, want error, hint string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var attempts atomic.Int32
	if cfg.Credentials == nil {
		cfg.Credentials = func(context.Context) (transport.Credentials, error) {
			if attempts.Add(1) > 1 {
				cancel()
			}
			return transport.Credentials{Password: "SECRET"}, nil
		}
	}
	_, err := cfg.Open(ctx)
	if !errors.Is(err, want) || !strings.Contains(err.Error(), hint) || strings.Contains(err.Error(), "SECRET") || attempts.Load() > 1 {
		t.Errorf("after %d attempts got %v; want %v with %q and no secret", attempts.Load(), err, want, hint)
	}
}

func TestTLS(t *testing.T) {
	t.Parallel()
	issuer := httptest.NewTLSServer(nil) // for its certificate, which names 127.0.0.1
	issuer.Close()
	trusting := &tls.Config{RootCAs: x509.NewCertPool(), NextProtos: []string{"h2"}}
	trusting.RootCAs.AddCert(issuer.Certificate())
	secure := serve(t, server.Config{TLS: &tls.Config{Certificates: issuer.TLS.Certificates}})

	c := openWith(t, transport.Config{URL: "realms://" + secure.addr, TLS: trusting})
	got := c.collect("", messaging.SubscriptionConfig{Queue: "q"})
	body := strings.Repeat("0123456789", 100_000)
	check(t, c.publisher(messaging.PublisherConfig{}).Publish(t.Context(), messaging.Message{Queue: "q", Body: []byte(body)}))
	if d := receive(t, got); string(d.Body) != body {
		t.Errorf("got a body of %d bytes that differs", len(d.Body))
	}

	refusedAtOnce(t, transport.Config{URL: "realms://" + secure.addr}, messaging.ErrUnauthorized, "Config.TLS")
	refusedAtOnce(t, transport.Config{URL: secure.url()}, messaging.ErrInvalid, "use realms://")
	refusedAtOnce(t, transport.Config{URL: "realms://" + serve(t, server.Config{}).addr, TLS: trusting}, messaging.ErrInvalid, "use realm://")

	strict := serve(t, server.Config{TLS: &tls.Config{Certificates: issuer.TLS.Certificates, ClientAuth: tls.RequireAnyClientCert}})
	cfg := transport.Config{URL: "realms://" + strict.addr, TLS: trusting, OnEvent: func(messaging.Event) {}}
	wantErr(t, errOf(cfg.Open(t.Context())), messaging.ErrUnauthorized)
	trusting.Certificates = issuer.TLS.Certificates
	openWith(t, cfg)
}

func mockURL(t *testing.T, h http.HandlerFunc) string {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return "realm://" + s.Listener.Addr().String()
}

func TestStockServerGetsNothingAndOpenSaysWhatToDo(t *testing.T) {
	t.Parallel()
	for _, echoed := range [][]string{nil, {"ferry.v1"}} {
		heard := make(chan []byte, 8)
		url := mockURL(t, func(w http.ResponseWriter, r *http.Request) {
			ws, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: echoed})
			if err != nil {
				return
			}
			defer func() { _ = ws.CloseNow() }()
			_ = ws.Write(t.Context(), websocket.MessageText, []byte(`0{"sid":"a","upgrades":[],"pingInterval":5000,"pingTimeout":10000}`))
			_, message, _ := ws.Read(t.Context())
			heard <- message
		})
		refusedAtOnce(t, transport.Config{URL: url}, messaging.ErrUnsupported, "add compat=tyo")
		if message := receive(t, heard); len(message) > 0 {
			t.Errorf("the server got %q", message)
		}
	}
}

func TestCompatClientAndExtensionClientExchangeJSON(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	clients := []*client{open(t, n.url()), open(t, n.url()+"?compat=tyo")}
	for i, from := range clients {
		topic := fmt.Sprint("t", i)
		got := clients[1-i].collect("reader of "+topic, messaging.SubscriptionConfig{Topic: topic})
		m := messaging.Message{Topic: topic, Body: []byte(`{"n":1}`), ContentType: "application/json"}
		check(t, from.publisher(messaging.PublisherConfig{Name: "writer"}).Publish(t.Context(), m))
		if d := receive(t, got); !bytes.Equal(d.Body, m.Body) || d.From != "writer" {
			t.Errorf("client %d got %+v", 1-i, d)
		}
	}
}

func TestOtherHTTPServer(t *testing.T) {
	t.Parallel()
	refusedAtOnce(t, transport.Config{URL: mockURL(t, http.NotFound)}, messaging.ErrInvalid, "HTTP 404")
	elsewhere := mockURL(t, func(http.ResponseWriter, *http.Request) { t.Error("the redirect was followed") })
	redirect := http.RedirectHandler(strings.Replace(elsewhere, "realm", "http", 1), http.StatusFound)
	refusedAtOnce(t, transport.Config{URL: mockURL(t, redirect.ServeHTTP)}, messaging.ErrInvalid, "HTTP 302")
}

func TestAMQPServer(t *testing.T) {
	t.Parallel()
	url := mockURL(t, func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = conn.Write([]byte("AMQP\x00\x00\x09\x01"))
			_ = conn.Close()
		}
	})
	refusedAtOnce(t, transport.Config{URL: url}, messaging.ErrInvalid, "use amqp://")
}

func TestConnectionTimeoutBoundsAMuteServer(t *testing.T) {
	t.Parallel()
	url := mockURL(t, func(w http.ResponseWriter, r *http.Request) {
		if ws, err := websocket.Accept(w, r, nil); err == nil {
			_, _, _ = ws.Read(t.Context())
			_ = ws.CloseNow()
		}
	})
	_, err := transport.Config{URL: url + "?connection_timeout=200", OnEvent: func(messaging.Event) {}}.Open(t.Context())
	wantErr(t, err, context.DeadlineExceeded)
}

func TestAdmission(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{Auth: server.Auth{
		Enabled: true,
		Tokens:  []server.Token{{Token: "acme/SECRET", Realm: "acme"}},
		Realms:  map[string]server.Realm{"acme": {Key: "a+SECRET="}, "other": {}},
	}})
	open(t, n.urlAs("acme%2FSECRET"))
	open(t, n.urlAs("acme%2FSECRET")+"/acme/")
	open(t, n.url()+"/acme?role=consumer&key=a+SECRET=")
	if err := open(t, n.urlAs("acme%2FSECRET")+"?role=consumer").awaitEvent(messaging.EventWarning).Err; !strings.Contains(err.Error(), "no effect") {
		t.Errorf("a role beside a token gives the warning %v", err)
	}
	for _, url := range []string{
		n.url(), n.urlAs("SECRET"), n.urlAs("acme%2FSECRET") + "/other", n.url() + "/acme?role=consumer&key=SECRET",
		n.url() + "/acme?role=manager&key=a+SECRET=", n.url() + "/other?role=consumer&key=a+SECRET=",
	} {
		_, err := transport.Open(t.Context(), url)
		if !errors.Is(err, messaging.ErrUnauthorized) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%s: got %v, want ErrUnauthorized and no secret", url, err)
		}
	}
}

const jwtSecret = "0123456789abcdef0123456789abcdef"

// renewing issues a different token each time. Only the first expires soon.
func renewing(firstLife time.Duration) func(context.Context) (transport.Credentials, error) {
	var issued atomic.Int64
	return func(context.Context) (transport.Credentials, error) {
		life := time.Duration(issued.Add(1)) * time.Hour
		if life == time.Hour {
			life = firstLife
		}
		claims := jwt.MapClaims{"realm": "acme", "role": "both", "exp": time.Now().Add(life).Unix()}
		token, err := jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString([]byte(jwtSecret))
		return transport.Credentials{Password: token}, err
	}
}

func serveJWTs(t *testing.T) *node {
	return serve(t, server.Config{Auth: server.Auth{Enabled: true, JWTSecret: jwtSecret, Realms: map[string]server.Realm{"acme": {}}}})
}

func TestExpiredTokenEndsTheLinkAndIsRenewed(t *testing.T) {
	t.Parallel()
	c := openWith(t, transport.Config{URL: serveJWTs(t).url(), Credentials: renewing(4 * time.Second)})
	got := c.collect("", messaging.SubscriptionConfig{Queue: "q"})
	if err := c.awaitEvent(messaging.EventDisconnected).Err; !strings.Contains(err.Error(), "expired") {
		t.Errorf("the link ended with %v", err)
	}
	check(t, c.publisher(messaging.PublisherConfig{}).Publish(t.Context(), messaging.Message{Queue: "q"}))
	receive(t, got)
}

// The server hears nothing of the first link's end, and would wait half an
// hour for its heartbeats.
func TestReconnectTakesOverNamesAndMessagesAtOnce(t *testing.T) {
	t.Parallel()
	proxy := faultnet.Start(t, serveJWTs(t).addr)
	c := openWith(t, transport.Config{URL: "realm://" + proxy.Addr() + "?heartbeat=600", Credentials: renewing(time.Hour)})
	got := make(chan *messaging.Delivery, 2)
	c.subscribe("solo", messaging.SubscriptionConfig{Queue: "q"}, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		if got <- d; d.Redelivered {
			return messaging.Ack, nil
		}
		return messaging.Pending, nil
	})
	check(t, c.publisher(messaging.PublisherConfig{}).Publish(t.Context(), messaging.Message{Queue: "q"}))
	first := receive(t, got)
	proxy.HalfOpen(faultnet.Server)
	if again := receive(t, got); again.ID != first.ID || again.Attempt != 1 || !again.Redelivered {
		t.Errorf("got %+v", again)
	}
}

func TestSilentLinkIsNoticedAtBothEnds(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	proxy := faultnet.Start(t, n.addr)
	c := open(t, "realm://"+proxy.Addr()+"?heartbeat=1")
	c.collect("solo", messaging.SubscriptionConfig{Queue: "q"})
	online := make(chan bool, 16)
	defer must[func()](t)(open(t, n.url()).Watch(t.Context(), messaging.RoleConsumer, "solo", func(is bool) { online <- is }))()
	if !receive(t, online) {
		t.Fatal("the consumer starts offline")
	}

	proxy.Freeze()
	if err := c.awaitEvent(messaging.EventDisconnected).Err; !strings.Contains(err.Error(), "heartbeats") {
		t.Errorf("the link ended with %v", err)
	}
	if receive(t, online) {
		t.Fatal("the server did not notice")
	}
	proxy.Restore()
	if !receive(t, online) {
		t.Error("the consumer did not return")
	}
}
