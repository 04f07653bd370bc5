// Package compat is the realm driver's mode for a stock tyo-mq server, which a
// URL asks for with compat=tyo. docs/realm-compat.md says what it offers.
//
// That server ties a name, and the messages in flight for it, to a socket. So
// a link is one socket to publish on, and one more for each name, subscription
// and watch. Losing any of them ends the link.
package compat

import (
	"context"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/endpoint"
)

// New returns a Connector for the server at e.
func New(e *endpoint.Endpoint) driver.Connector { return &connector{endpoint: e} }

type connector struct {
	endpoint *endpoint.Endpoint
	lost     lostNames
	ledger   ledger
}

func (c *connector) Info() driver.Info {
	return driver.Info{
		System:         "tyo-mq",
		Address:        c.endpoint.String(),
		ConnectTimeout: c.endpoint.ConnectTimeout,
		Lacks:          driver.Exchanges | driver.Mandatory | driver.Native,
	}
}

func (c *connector) Connect(ctx context.Context, listener driver.LinkListener) (driver.Link, error) {
	l := &link{connector: c, listener: listener, window: semaphore.NewWeighted(sendWindow)}
	l.life, l.end = context.WithCancelCause(context.Background())
	s, err := l.dial(ctx, nil)
	if err != nil {
		l.drop()
		return nil, err
	}
	l.publishing = s
	s.adopt()
	return l, nil
}

type link struct {
	*connector
	listener   driver.LinkListener
	life       context.Context
	end        context.CancelCauseFunc
	publishing *socket
	window     *semaphore.Weighted // bytes published and not yet answered for

	spawning   sync.Mutex
	goroutines sync.WaitGroup
}

func unsupported(feature, advice string) error {
	return fmt.Errorf("%w: %s, with compat=tyo; %s", messaging.ErrUnsupported, feature, advice)
}

const useOurServer = `use "ferry serve" or RabbitMQ`

// spawn runs f, which returns once the link has ended, unless it already has.
func (l *link) spawn(f func()) bool {
	l.spawning.Lock()
	defer l.spawning.Unlock()
	if l.life.Err() != nil {
		return false
	}
	l.goroutines.Go(f)
	return true
}

// open dials a further socket for the link.
func (l *link) open(ctx context.Context, handle handler) (*socket, error) {
	s, err := l.dial(ctx, handle)
	if err != nil {
		return nil, l.blame(ctx, err)
	}
	return s, nil
}

// blame returns err, a further socket's failure, or ErrLinkDown if the link
// proves to be lost too.
func (l *link) blame(ctx context.Context, err error) error {
	if ctx.Err() == nil {
		_ = l.publishing.ask(ctx) // only whether the link outlives it matters
	}
	if l.life.Err() != nil {
		return driver.ErrLinkDown
	}
	return err
}

func (l *link) Declare(context.Context, messaging.Topology) (string, error) {
	return "", unsupported("a Topology", "leave it empty, since a subscription makes its own queue")
}

func (l *link) Done() <-chan struct{} { return l.life.Done() }
func (l *link) Err() error            { return context.Cause(l.life) }

func (l *link) Close(ctx context.Context) error {
	defer l.drop()
	if l.life.Err() != nil {
		return nil
	}
	return l.publishing.leave(ctx)
}

func (l *link) drop() {
	l.spawning.Lock()
	l.end(driver.ErrLinkDown)
	l.spawning.Unlock()
	l.goroutines.Wait()
}
