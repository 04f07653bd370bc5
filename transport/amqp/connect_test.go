package amqp_test

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
)

func open(t *testing.T, cfg transport.Config) error {
	t.Helper()
	cfg.OnEvent = func(messaging.Event) {}
	conn, err := cfg.Open(t.Context())
	if err == nil {
		check(t, conn.Close(t.Context()))
	}
	return err
}

// sockets lists each of v's connections as "user name".
func sockets(t *testing.T, v rabbittest.Vhost) (list []string) {
	t.Helper()
	connections, err := v.Connections()
	check(t, err)
	for _, c := range connections {
		list = append(list, c.User+" "+c.Name)
	}
	slices.Sort(list)
	return list
}

// TestConfiguredNode holds the tests that need more than a stock broker.
func TestConfiguredNode(t *testing.T) {
	t.Parallel()
	node := rabbittest.Start(t, rabbittest.Options{
		TLS:    true,
		Config: []string{"max_message_size = 65536"},
		// As on RabbitMQ 4.3. Version 3.10 ignores it.
		Advanced: "[{rabbit, [{permit_deprecated_features, #{transient_nonexcl_queues => false, global_qos => false, queue_master_locator => false}}]}].",
	})
	secureURL := func(v rabbittest.Vhost, login string) string {
		return "amqps://" + login + node.TLSAddr() + "/" + url.PathEscape(v.Name)
	}

	t.Run("BadMessages", func(t *testing.T) { checkBadMessages(t, node.Vhost(t)) })

	t.Run("DeprecatedFeaturesDenied", func(t *testing.T) {
		c := connect(t, node.Vhost(t).URL())
		tp := c.tap(subConfig{Topic: "a", Retry: soon})
		c.publish(message{Topic: "a"})
		tp.next("", messaging.Requeue)
		held := receive(t, tp.deliveries)
		version, err := node.Version()
		check(t, err)
		err = c.Admin().Declare(t.Context(), messaging.Topology{Queues: []messaging.Queue{{Name: "brief", Transient: true}}})
		located := messaging.Queue{Name: "located", Arguments: map[string]any{"x-queue-master-locator": "client-local"}}
		locatorErr := c.Admin().Declare(t.Context(), messaging.Topology{Queues: []messaging.Queue{located}})
		located.Name, located.Exclusive = "ours", true
		check(t, c.Admin().Declare(t.Context(), messaging.Topology{Queues: []messaging.Queue{located}}))
		if strings.HasPrefix(version, "3.10.") {
			check(t, err)
			check(t, locatorErr)
		} else {
			refusal(t, locatorErr, messaging.ErrUnsupported, "located", "queue_master_locator")
			refusal(t, err, messaging.ErrUnsupported, "brief", "transient_nonexcl_queues")
		}
		check(t, held.Settle(messaging.Ack, nil)) // stale, had the link dropped
	})

	t.Run("TLS", func(t *testing.T) {
		v := node.Vhost(t)
		trust, err := node.ClientTLS("")
		check(t, err)
		c := connectWith(t, transport.Config{URL: secureURL(v, ""), TLS: trust})
		tp := c.tap(subConfig{Queue: "q"})
		body := strings.Repeat("x", 60<<10)
		c.publish(message{Queue: "q", Body: []byte(body)})
		tp.next(body, messaging.Ack)
		equal(t, "the caller's ServerName", trust.ServerName, "")

		ca := "?cacertfile=" + url.QueryEscape(node.CAFile())
		check(t, open(t, transport.Config{URL: secureURL(v, "") + ca}))
		refusal(t, open(t, transport.Config{URL: secureURL(v, "")}), messaging.ErrUnauthorized, "cacertfile")
		refusal(t, open(t, transport.Config{URL: secureURL(v, "") + ca + "&server_name_indication=other.example"}), messaging.ErrUnauthorized, "other.example")
		refusal(t, open(t, transport.Config{URL: secureURL(v, "") + ca + ".absent"}), messaging.ErrInvalid, "cacertfile")
		refusal(t, open(t, transport.Config{URL: "amqps://" + node.Addr(), TLS: trust}), messaging.ErrInvalid, "does not speak TLS")
	})

	t.Run("ClientCertificate", func(t *testing.T) {
		v := node.Vhost(t)
		check(t, node.AddUser("robot", "unused"))
		check(t, v.Permit("robot", ".*", ".*", ".*"))
		withCertificate, err := node.ClientTLS("robot")
		check(t, err)
		files, err := node.IssueCertificate("robot")
		check(t, err)
		query := url.Values{"cacertfile": {node.CAFile()}, "certfile": {files.CertFile}, "keyfile": {files.KeyFile}, "auth_mechanism": {"external"}}

		connectWith(t, transport.Config{URL: secureURL(v, ""), TLS: withCertificate, Name: "config"})
		connectWith(t, transport.Config{URL: secureURL(v, "") + "?" + query.Encode(), Name: "files"})
		connectWith(t, transport.Config{URL: secureURL(v, "guest:guest@"), TLS: withCertificate, Name: "password"})
		eventually(t, "the connections", []string{
			"guest password", "guest password (publishing)", "robot config", "robot config (publishing)", "robot files", "robot files (publishing)",
		}, func() []string { return sockets(t, v) })

		stranger, err := node.ClientTLS("stranger")
		check(t, err)
		refusal(t, open(t, transport.Config{URL: secureURL(v, ""), TLS: stranger}), messaging.ErrUnauthorized)
	})
}

func TestCredentialsAreAskedForAtEachReconnect(t *testing.T) {
	v := newVhost(t)
	restrictedURL(t, v, ".*", ".*", ".*")
	proxy := faultnet.Start(t, v.Node.Addr())
	var password atomic.Value
	password.Store("secret")
	c := connectWith(t, transport.Config{URL: v.URL(proxy.Addr()), Name: "billing", Credentials: func(context.Context) (transport.Credentials, error) {
		return transport.Credentials{Username: v.Name, Password: password.Load().(string)}, nil
	}})
	c.declare("q")
	check(t, v.Node.SetPassword(v.Name, "rotated"))
	password.Store("rotated")
	proxy.Cut()
	c.publish(message{Queue: "q"})
	eventually(t, "the connections", []string{v.Name + " billing", v.Name + " billing (publishing)"}, func() []string { return sockets(t, v) })
}

func TestRefusalsAtOpen(t *testing.T) {
	v := newVhost(t)
	user := v.Name + "-limited" // not to be taken for a connection limit
	check(t, v.Node.AddUser(user, "p@ss/w:rd"))
	refusal(t, open(t, transport.Config{URL: v.URLAs("guest", "wrong")}), messaging.ErrUnauthorized, "password")
	refusal(t, open(t, transport.Config{URL: v.URL() + "-absent"}), messaging.ErrNotFound, "vhost")
	refusal(t, open(t, transport.Config{URL: v.URLAs(user, "p@ss/w:rd")}), messaging.ErrUnauthorized, "vhost")
	check(t, v.Permit(user, "", "", ""))
	check(t, open(t, transport.Config{URL: " " + v.URLAs(user, "p@ss/w:rd") + "/\n"}))
}

type deaf struct{}

func (deaf) Blocked(string) {}
func (deaf) Warn(error)     {}

func TestBrokenHandshakeIsNoRefusal(t *testing.T) {
	v := newVhost(t)
	proxy := faultnet.Start(t, v.Node.Addr())
	connector, err := transport.Config{URL: v.URL(proxy.Addr())}.Connector()
	check(t, err)
	for _, bytes := range []int{4, 9, 100, 300} { // in the header, and in the login
		proxy.CutAfter(faultnet.ToServer, bytes)
		l, err := connector.Connect(t.Context(), deaf{})
		if err == nil {
			t.Fatalf("connected through a cut after %d bytes; closing: %v", bytes, l.Close(t.Context()))
		}
		if errors.Is(err, messaging.ErrUnauthorized) {
			t.Errorf("a cut after %d bytes reads as %v", bytes, err)
		}
		proxy.Restore()
	}
}

func TestNoRivalGetsANameAsItsGhostLetsGo(t *testing.T) {
	v := newVhost(t)
	first, second := faultnet.Start(t, v.Node.Addr()), faultnet.Start(t, v.Node.Addr())
	c, rival, me := connect(t, v.URL(first.Addr(), second.Addr())), connect(t, v.URL()), messaging.ConsumerConfig{Name: "me"}
	_, err := c.Consumer(t.Context(), me)
	check(t, err)
	first.HalfOpen(faultnet.Server)
	eventually(t, "it has reconnected", true, func() bool { return second.Links() == 2 && c.Health() == nil })
	first.Cut()
	eventually(t, "the heirs", 0, func() int {
		for range 20 {
			_, err := rival.Consumer(t.Context(), me)
			refusal(t, err, messaging.ErrNameTaken)
		}
		return len(queueNames(t, v, "ferry.heir.me"))
	})
	_, err = rival.Consumer(t.Context(), me)
	refusal(t, err, messaging.ErrNameTaken)
}

func TestHostsAreTriedInTurn(t *testing.T) {
	v := newVhost(t)
	down, frozen, up := faultnet.Start(t, v.Node.Addr()), faultnet.Start(t, v.Node.Addr()), faultnet.Start(t, v.Node.Addr())
	down.Down()
	frozen.Freeze()
	c := connectWith(t, transport.Config{URL: v.URL(down.Addr(), frozen.Addr(), up.Addr()), ConnectTimeout: patience})
	equal(t, "the sockets to the host that is up", up.Links(), 2)
	down.Restore()
	up.Down()
	eventually(t, "the sockets to the next host", 2, down.Links)
	c.declare("q")
}
