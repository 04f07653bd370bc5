package amqp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A link is a consuming and a publishing socket to one node. It ends when
// either does.
type link struct {
	connector *connector
	listener  driver.LinkListener
	host      string
	codec     codec

	ctx        context.Context // ends with the link; its cause says why
	cancel     context.CancelCauseFunc
	goroutines sync.WaitGroup
	closing    atomic.Bool

	home                  *socket // the first consuming socket, which owns exclusive queues
	consuming, publishing socketGroup
	calls                 limit
	idle                  chan *channel // a spare for call
	browsing              limit         // one reader of dead letters at a time
	publisher             *publisher
	keeper                *keeper
	alarm                 atomic.Pointer[alarm]

	mortal  sync.Map // the exclusive queues that this link gave side queues
	notLogs sync.Map // the queues that refuseLog has passed

	mu      sync.Mutex
	sockets map[*socket]string // each with the reason why it is blocked, if it is
	streams map[*stream]struct{}
}

// An alarm is a spell during which the broker takes no publishes.
type alarm struct {
	reason string
	over   chan struct{}
}

var (
	_ driver.Link  = (*link)(nil)
	_ driver.Admin = (*link)(nil)
)

func newLink(ctx context.Context, c *connector, d *dialer, listener driver.LinkListener) (*link, error) {
	l := &link{
		connector: c,
		listener:  listener,
		host:      d.host,
		browsing:  make(limit, 1),
		idle:      make(chan *channel, 1),
		sockets:   map[*socket]string{},
		streams:   map[*stream]struct{}{},
	}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	l.consuming = socketGroup{link: l, role: roleConsume, turn: make(limit, 1)}
	l.publishing = socketGroup{link: l, role: rolePublish, turn: make(limit, 1)}
	for _, g := range []*socketGroup{&l.consuming, &l.publishing} {
		if err := g.grow(ctx, d); err != nil {
			l.fail(err)
			l.goroutines.Wait()
			return nil, err
		}
	}
	l.home = l.consuming.sockets[0]
	channelMax := int(l.home.conn.Config.ChannelMax)
	l.calls = make(limit, min(max(channelMax/4, 1), homeReserve/2))
	l.codec = codec{exchange: c.exchange, user: d.user, frameSize: l.home.conn.Config.FrameSize}
	l.publisher = newPublisher(l, channelMax)
	l.keeper = newKeeper(l)
	return l, nil
}

// spawn starts a goroutine that Close waits for, unless the link has ended.
func (l *link) spawn(f func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return false
	}
	l.goroutines.Go(f)
	return true
}

// adopt ties s and the link together: each ends with the other.
func (l *link) adopt(s *socket) error {
	closed := s.conn.NotifyClose(make(chan *amqp091.Error, 1))
	blocks := s.conn.NotifyBlocked(make(chan amqp091.Blocking, 1))
	l.setBlocked(s, "")
	watching := l.spawn(func() {
		defer s.drop()
		for {
			select {
			case b, ok := <-blocks:
				switch {
				case !ok:
					blocks = nil
				case b.Active:
					l.setBlocked(s, cmp.Or(b.Reason, "a resource alarm"))
				default:
					l.setBlocked(s, "")
				}
			case e := <-closed:
				if e != nil {
					l.fail(fmt.Errorf("%s: %s", l.host, reasonOf(e)))
				} else if !l.closing.Load() {
					l.fail(fmt.Errorf("%s: %w", l.host, cmp.Or(s.wire.failure(), messaging.ErrClosed)))
				}
				return
			}
		}
	})
	if !watching {
		s.drop()
		return l.downError()
	}
	return nil
}

func (l *link) setBlocked(s *socket, reason string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sockets[s] = reason
	for _, other := range l.sockets {
		reason = cmp.Or(reason, other)
	}
	switch current := l.alarm.Load(); {
	case reason != "" && current == nil:
		l.alarm.Store(&alarm{reason, make(chan struct{})})
		for s := range l.streams {
			s.wake.raise()
		}
	case reason == "" && current != nil:
		l.alarm.Store(nil)
		close(current.over)
	default:
		return
	}
	l.listener.Blocked(reason)
}

func (l *link) blocked() bool { return l.alarm.Load() != nil }

// fail ends the link, which frees every call into the library.
func (l *link) fail(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancel(cause)
	for s := range l.sockets {
		s.wire.drop()
	}
}

// down reports whether the link has ended. The library fails its calls a
// moment before the link hears why, so down waits out that moment.
func (l *link) down() bool {
	for s := range l.socketStates() {
		if s.conn.IsClosed() {
			<-l.Done()
		}
	}
	return l.ctx.Err() != nil
}

func (l *link) socketStates() map[*socket]string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.sockets)
}

// liveStreams returns the streams that keep accepts.
func (l *link) liveStreams(keep func(*stream) bool) []*stream {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(l.streams)), func(s *stream) bool { return !keep(s) })
}

// downError does not wrap the cause, which is no verdict on the failed call.
func (l *link) downError() error {
	return fmt.Errorf("%w: %s", driver.ErrLinkDown, l.Err().Error())
}

// warn reports trouble, unless it comes from the link or the work being stopped.
func (l *link) warn(doing string, err error) {
	if err = l.classify(err); err != nil && l.ctx.Err() == nil && !errors.Is(err, context.Canceled) {
		l.listener.Warn(fmt.Errorf("%s: %w", doing, err))
	}
}

func (l *link) Done() <-chan struct{} { return l.ctx.Done() }

func (l *link) Err() error { return context.Cause(l.ctx) }

func (l *link) Close(ctx context.Context) error {
	var err error
	if l.ctx.Err() == nil {
		err = l.Flush(ctx)
		l.warn("delete side queues", l.run(ctx, func() error { return l.removeOrphans(ctx) }))
		l.closing.Store(true)
		var goodbyes sync.WaitGroup
		for s, blocked := range l.socketStates() {
			if blocked == "" { // a blocked socket is not read, so it would never answer
				goodbyes.Go(func() { s.close(ctx) })
			}
		}
		goodbyes.Wait()
	}
	l.fail(messaging.ErrClosed)
	l.goroutines.Wait()
	return err
}
