package realm

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// A link is one admitted WebSocket. Its reader never blocks, so one slow
// subscription or caller holds up no other.
type link struct {
	conn     *ext.Conn
	listener driver.LinkListener
	welcome  ext.Welcome

	mu      sync.Mutex // taken before the conn's own
	lastID  uint64
	calls   map[uint64]*call
	handles map[uint64]handle

	untaken int           // bytes of the publish window in use
	blocked string        // why the server takes no publishes
	eased   chan struct{} // if not nil, closed when either may have improved
}

// A handle takes the frames addressed to a stream or a watch.
type handle interface {
	receive(ext.Frame) error
}

func startLink(conn *ext.Conn, welcome ext.Welcome, listener driver.LinkListener) *link {
	l := &link{
		conn: conn, listener: listener, welcome: welcome,
		calls: make(map[uint64]*call), handles: make(map[uint64]handle),
	}
	conn.Start(ext.Options{Heartbeat: welcome.Heartbeat, Handle: l.receive})
	return l
}

func (l *link) receive(f ext.Frame) error {
	switch f.Type {
	case ext.TypeResult, ext.TypeFailure, ext.TypeRefused, ext.TypeLetter:
		return l.answer(f)
	case ext.TypeDeliver, ext.TypeEnded, ext.TypePresence:
		l.mu.Lock()
		h := l.handles[f.ID]
		l.mu.Unlock()
		if h == nil { // released while the frame was on its way
			return nil
		}
		return h.receive(f)
	case ext.TypeTaken:
		return l.taken(f)
	case ext.TypeBlocked:
		return l.block(f)
	case ext.TypeWarning:
		warning := new(ext.Error)
		err := f.Decode(warning)
		if err == nil {
			l.listener.Warn(warning)
		}
		return err
	}
	return f.Unexpected()
}

func (l *link) Done() <-chan struct{} { return l.conn.Done() }

func (l *link) Err() error { return l.conn.Err() }

// down is the error for a call on a link that has ended or is ending. It does
// not wrap the cause, whose sentinels are not the call's.
func (l *link) down(ctx context.Context) error {
	select {
	case <-l.Done():
	default:
		select {
		case <-l.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return fmt.Errorf("%w: %s", driver.ErrLinkDown, l.Err().Error())
}

func (l *link) Close(ctx context.Context) error {
	err := l.request(ctx, ext.TypeGoodbye, nil, nil)
	l.conn.Drop(messaging.ErrClosed)
	l.conn.Wait()
	if errors.Is(err, driver.ErrLinkDown) {
		return nil
	}
	return err
}

func (l *link) Declare(ctx context.Context, t messaging.Topology) (string, error) {
	if len(t.Exchanges) > 0 || len(t.Bindings) > 0 {
		return "", errExchanges
	}
	queues, err := ext.NewQueues(t.Queues)
	if err != nil || len(queues) == 0 {
		return "", err
	}
	var generated ext.Text
	err = l.request(ctx, ext.TypeDeclare, &queues, &generated)
	return string(generated), err
}

func (l *link) Remove(ctx context.Context, src driver.Source) error {
	return l.request(ctx, ext.TypeRemove, new(ext.Text(src.Queue)), nil)
}
