// Package client builds the interfaces of package messaging on any driver.
//
// One goroutine per connection replaces lost links (link.go). Whatever has to
// be there again on each link is a resource, which keeps itself up
// (resource.go). Everything that closes does so through a shutdown
// (shutdown.go).
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// Options are the settings of transport.Config that no driver sees.
type Options struct {
	Logger     *zap.Logger
	OnEvent    func(messaging.Event)
	Middleware []messaging.Middleware
}

type connection struct {
	connector  driver.Connector
	info       driver.Info
	middleware []messaging.Middleware
	events     *reporter

	life       context.Context // ends when Close needs no further link
	end        context.CancelFunc
	background sync.WaitGroup
	shutdown   *shutdown

	// Close shuts intake first and calls last, so that draining handlers can
	// still make publishers and use Admin.
	intake, calls *scope
	consumers     set[*consumer]
	dependents    set[closer] // publishers, RPC clients, watches and pulled messages
	names         nameTable

	link      atomic.Pointer[link] // the newest link, which may have ended
	changed   signal               // the link, its readiness or its blocking
	restoring chan struct{}        // a slot for each resource being set up again

	mu        sync.Mutex
	outage    error // why the last attempt to connect failed, since the link ended
	resources map[*resource]struct{}
}

// maxRestoring bounds how many resources are set up again at once.
const maxRestoring = 8

// Open connects, and keeps the connection up until it is closed.
func Open(ctx context.Context, connector driver.Connector, opts Options) (messaging.Connection, error) {
	info := connector.Info()
	info.ConnectTimeout = cmp.Or(info.ConnectTimeout, defaultTimeout)
	c := &connection{
		connector:  connector,
		info:       info,
		middleware: slices.Clone(opts.Middleware),
		events:     newReporter(opts, info.Address),
		shutdown:   newShutdown(context.Background()),
		intake:     newScope(),
		calls:      newScope(),
		restoring:  make(chan struct{}, maxRestoring),
		resources:  map[*resource]struct{}{},
	}
	ctx, cancel := context.WithTimeout(ctx, info.ConnectTimeout)
	defer cancel()
	l, err := c.connect(ctx, isPermanent)
	if err != nil {
		return nil, fmt.Errorf("messaging: open %s: %w", info.Address, err)
	}
	c.life, c.end = context.WithCancel(context.Background())
	c.adopt(l)
	c.background.Go(func() { c.events.relay(c.life) })
	c.background.Go(c.replaceLostLinks)
	return c, nil
}

// LinkOf waits for the live link of a connection made by Open.
func LinkOf(ctx context.Context, conn messaging.Connection) (driver.Link, error) {
	c, ok := conn.(*connection)
	if !ok {
		return nil, fmt.Errorf("messaging: %w", validate.Errorf("a %T is not a connection from transport.Open", conn))
	}
	var live driver.Link
	err := c.calls.run(ctx, func(ctx context.Context) error {
		return c.withLink(ctx, func(l *link) error {
			live = l.Link
			return nil
		})
	})
	return live, failure("get link", "", err)
}

func (c *connection) Admin() messaging.Admin { return admin{c} }

func (c *connection) Health() error {
	return failure("health", "", c.health())
}

func (c *connection) health() error {
	if c.shutdown.begun() {
		return messaging.ErrClosed
	}
	l := c.link.Load()
	if err := c.unwritable(l); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for r := range c.resources {
		if err := r.health(l); err != nil {
			return err
		}
	}
	return nil
}

func (c *connection) Close(ctx context.Context) error {
	for _, co := range c.consumers.list() {
		co.halt()
	}
	s := handlerOf(ctx)
	return closeFor(ctx, "close", "", func(ctx context.Context) error {
		return c.shutdown.run(ctx, s != nil && s.conn == c, c.drain)
	})
}

func (c *connection) drain(patience, cleanup context.Context) error {
	c.intake.shut()
	drainErr := closeAll(patience, c.consumers.list())
	c.calls.shut()
	flushErr := closeAll(patience, c.dependents.list())
	c.end()
	c.background.Wait()
	return errors.Join(drainErr, flushErr, c.link.Load().close(cleanup))
}

// lacks refuses a feature that the transport does not have.
func (c *connection) lacks(f driver.Feature, name string) error {
	if c.info.Lacks&f == 0 {
		return nil
	}
	return c.unsupported(name)
}

func (c *connection) unsupported(feature string) error {
	return fmt.Errorf("%w: the %s transport has no %s", messaging.ErrUnsupported, c.info.System, feature)
}

// failure wraps err, if any, with the operation and what it was about.
func failure(op, subject string, err error) error {
	switch {
	case err == nil:
		return nil
	case subject == "":
		return fmt.Errorf("messaging: %s: %w", op, err)
	default:
		return fmt.Errorf("messaging: %s %.255q: %w", op, subject, err)
	}
}

// wrap applies one kind of middleware to next, the first outermost.
func wrap[F any](c *connection, at messaging.Endpoint, next F, kind func(messaging.Middleware) func(messaging.Endpoint, F) F) (_ F, wrapped bool) {
	at.System = c.info.System
	for _, m := range slices.Backward(c.middleware) {
		if layer := kind(m); layer != nil {
			next, wrapped = layer(at, next), true
		}
	}
	return next, wrapped
}
