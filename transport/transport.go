// Package transport opens a [messaging.Connection] from a URL. A program's
// main package imports it with the drivers that it wants:
//
//	import _ "github.com/ferrymq/ferry/transport/amqp" // or …/transport/all
//
//	conn, err := transport.Open(ctx, os.Getenv("FERRY_URL"))
package transport

import (
	"context"
	"crypto/tls"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/internal/client"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// Config says how to connect. Only URL is needed, and its parameters override
// the fields that mean the same.
type Config struct {
	// URL picks the driver and the broker: memory://, amqp[s]:// or realm[s]://.
	URL string
	// Name labels the connection at the broker, as in RabbitMQ's management UI.
	Name string

	// Logger receives every event. If neither it nor OnEvent is set, warnings
	// go to standard error.
	Logger *zap.Logger
	// OnEvent receives every event, from any goroutine, and may use or close
	// the connection. Ferry waits 250 ms for it, then goes on beside it.
	OnEvent func(messaging.Event)
	// Middleware wraps every publisher, handler and RPC client.
	Middleware []messaging.Middleware

	// TLS configures an amqps or realms URL. It is not changed.
	TLS *tls.Config
	// Credentials, if set, replace those in the URL, and are asked for again
	// at each reconnect.
	Credentials func(context.Context) (Credentials, error)
	// ConnectTimeout bounds Open, and each later attempt to connect: 30 s if zero.
	ConnectTimeout time.Duration
	// Heartbeat is how often an idle link is checked: the driver's default if zero.
	Heartbeat time.Duration
	// ChannelMax is the most AMQP channels on a socket: the driver's default if zero.
	ChannelMax int
}

// Credentials are a user's name and password, or a token as the Password.
type Credentials = driver.Credentials

// Open connects to the broker at url with the default Config.
func Open(ctx context.Context, url string) (messaging.Connection, error) {
	return Config{URL: url}.Open(ctx)
}

// Open connects, trying again until ctx or the ConnectTimeout ends. A bad URL
// and bad credentials fail at once. From then on the connection reconnects
// by itself until it is closed.
func (c Config) Open(ctx context.Context) (messaging.Connection, error) {
	connector, err := c.Connector()
	if err != nil {
		return nil, err
	}
	return c.OpenConnector(ctx, connector)
}

// Connector returns the driver's Connector for c, for code that wraps one.
func (c Config) Connector() (driver.Connector, error) {
	if c.ConnectTimeout < 0 || c.Heartbeat < 0 || c.ChannelMax < 0 {
		return nil, fmt.Errorf("transport: %w: ConnectTimeout, Heartbeat and ChannelMax cannot be negative", messaging.ErrInvalid)
	}
	factory, url, err := lookUp(c.URL)
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	connector, err := factory(url, driver.Options{
		Name:           c.Name,
		TLS:            c.TLS.Clone(),
		Credentials:    c.Credentials,
		ConnectTimeout: c.ConnectTimeout,
		Heartbeat:      c.Heartbeat,
		ChannelMax:     c.ChannelMax,
	})
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	return connector, nil
}

// OpenConnector is Open on the given Connector. Of c it uses only Logger,
// OnEvent and Middleware.
func (c Config) OpenConnector(ctx context.Context, connector driver.Connector) (messaging.Connection, error) {
	return client.Open(ctx, connector, client.Options{Logger: c.Logger, OnEvent: c.OnEvent, Middleware: c.Middleware})
}

// Link returns conn's live link, waiting for one during an outage. It lets a
// driver offer its broker's own features on a connection; the caller must not
// close it.
func Link(ctx context.Context, conn messaging.Connection) (driver.Link, error) {
	return client.LinkOf(ctx, conn)
}
