// Package realm is the driver for a realm server, which it reaches over one
// WebSocket. Import it for its schemes:
//
//	import _ "github.com/ferrymq/ferry/transport/realm"
//
// It links none of the server's dependencies. The server is package
// [github.com/ferrymq/ferry/transport/realm/server], or "ferry serve".
//
// # Address
//
//	realm://[token@]host[:port][/realm][?parameters]
//	realms://…   the same over TLS, with transport.Config.TLS if it is set
//
// The host is localhost if it is missing, and the port 17352. The realm is the
// token's, or else "default". In a token or key, escape / ? # : & and % as in
// any URL; a "+" stands for itself. transport.Config.Credentials replaces the
// token, as a Password with no Username. The parameters are:
//
//	role                producer, consumer or both, to be admitted without a token
//	key                 the realm's pre-shared key
//	heartbeat           seconds; 10 by default
//	connection_timeout  milliseconds; 30000 by default
//	compat=tyo          the server is a stock tyo-mq server
//
// The rest of this page is about Ferry's own server. docs/realm-compat.md says
// what compat=tyo leaves out.
//
// # Guarantees
//
// All of package messaging's. A confirmed message is on the server's disk if
// its queue is durable. While that disk is full, Publish waits and then fails
// with messaging.ErrBlocked, and consumers keep draining. A link that is silent
// for three heartbeats is replaced, and the new one takes over its names and
// messages at once. What the connection's role may not do is
// messaging.ErrUnauthorized.
//
// # Mapping
//
// Queues, topics, retries, dead letters and names are the server's own, so
// nothing is translated. docs/realm-extension.md has the wire format and what
// each role may do.
//
// # Limits
//
// Exchanges, their bindings and Message.Native are messaging.ErrUnsupported.
// A queue's arguments are booleans, numbers and strings. The server may set a
// lower limit on a body's size than messaging.MaxBodySize, and limits each
// connection's subscriptions and names. It is one node, so a URL has one host.
// HTTP_PROXY is not used, and redirects are not followed.
package realm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/compat"
	"github.com/ferrymq/ferry/transport/realm/internal/endpoint"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

func init() {
	transport.Register("realm", newConnector)
	transport.Register("realms", newConnector)
}

type connector struct {
	endpoint *endpoint.Endpoint
	secret   string // by which the server knows the links of this connector
}

func newConnector(rawURL string, opts driver.Options) (driver.Connector, error) {
	e, err := endpoint.Parse(rawURL, opts)
	if err != nil {
		return nil, err
	}
	if e.Compat {
		return compat.New(e), nil
	}
	return &connector{endpoint: e, secret: rand.Text()}, nil
}

func (c *connector) Info() driver.Info {
	return driver.Info{
		System:         "realm",
		Address:        c.endpoint.String(),
		ConnectTimeout: c.endpoint.ConnectTimeout,
		Lacks:          driver.Exchanges | driver.Native,
	}
}

// handshakeLimit bounds the server's frames up to its Welcome.
const handshakeLimit = 8 << 10

func (c *connector) Connect(ctx context.Context, l driver.LinkListener) (driver.Link, error) {
	e := c.endpoint
	token, err := e.Token(ctx)
	if err != nil {
		return nil, err
	}
	socket, err := e.Dial(ctx, ext.Subprotocol)
	if err != nil {
		return nil, err
	}
	conn := ext.NewConn(socket, handshakeLimit)
	keep := context.AfterFunc(ctx, func() { conn.Drop(ctx.Err()) })
	welcome, err := handshake(conn, &ext.Hello{
		Token: token, Realm: e.Realm, Role: e.Role, Key: e.Key,
		Connector: c.secret, Name: e.Name, Heartbeat: max(e.Heartbeat, 0),
	})
	if !keep() {
		err = fmt.Errorf("wait for the server's handshake: %w", ctx.Err())
	}
	if err != nil {
		conn.Drop(err)
		return nil, err
	}
	if token != "" && e.Role != "" && e.Role != welcome.Role {
		l.Warn(fmt.Errorf("the URL's role=%s has no effect: the token sets the role, which is %q", e.Role, welcome.Role))
	}
	return startLink(conn, welcome, l), nil
}

var errStockServer = fmt.Errorf("%w: the server does not speak Ferry's extension; if it is a stock tyo-mq server, add compat=tyo to the URL", messaging.ErrUnsupported)

// handshake lets the server speak first, so that one which merely echoed the
// subprotocol gets no credentials and no bytes that it cannot parse.
func handshake(conn *ext.Conn, hello *ext.Hello) (w ext.Welcome, err error) {
	if err := conn.Expect(ext.TypeGreeting, nil); errors.Is(err, ext.ErrProtocol) {
		return w, errStockServer
	} else if err != nil {
		return w, err
	}
	if err := conn.WriteNow(ext.TypeHello, hello); err != nil {
		return w, err
	}
	if err := conn.Expect(ext.TypeWelcome, &w); err != nil {
		return w, err
	}
	if w.Heartbeat < ext.MinHeartbeat || w.Window == 0 {
		return w, fmt.Errorf("%w: the server's Welcome has no usable heartbeat or window", ext.ErrProtocol)
	}
	return w, nil
}
