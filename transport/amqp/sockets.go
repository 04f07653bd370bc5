package amqp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
)

// A socketRole is what a socket is for, as its name at the broker ends.
type socketRole string

const (
	// roleConsume never publishes, so a resource alarm does not stop it.
	roleConsume socketRole = ""
	rolePublish socketRole = " (publishing)"
	// roleRaw is for what may close its socket: its end is not the link's.
	roleRaw socketRole = " (raw)"
)

const (
	maxSocketsPerRole = 32
	// homeReserve is how many of the first consuming socket's channels are
	// kept for what must run there: an exclusive queue belongs to one socket.
	homeReserve = 8
)

// A socket is one AMQP connection.
type socket struct {
	conn     *amqp091.Connection
	wire     *wire
	channels []*channel // of its socketGroup, some of them closed
}

func (s *socket) drop() {
	s.wire.drop()
	s.wire.writer.Wait()
}

// close says goodbye, or drops the socket once ctx ends.
func (s *socket) close(ctx context.Context) {
	defer context.AfterFunc(ctx, s.wire.drop)()
	_ = s.conn.Close() // it is closed either way
	s.drop()
}

// A channel is an AMQP channel that can say why it closed.
type channel struct {
	*amqp091.Channel
	socket *socket
	closed chan *amqp091.Error // yields the broker's reason, if any, once
}

func (s *socket) channel() (*channel, error) {
	ch, err := s.conn.Channel()
	if err != nil {
		return nil, err
	}
	return &channel{ch, s, ch.NotifyClose(make(chan *amqp091.Error, 1))}, nil
}

// close hands back the channel's unsettled messages. It can fail only by
// finding the channel closed.
func (ch *channel) close() { _ = ch.Close() }

// A socketGroup opens channels for one role, on more sockets when channel_max
// calls for them.
type socketGroup struct {
	link    *link
	role    socketRole
	turn    limit // guards sockets
	sockets []*socket
}

func (g *socketGroup) grow(ctx context.Context, d *dialer) error {
	s, err := d.dial(ctx, g.role)
	if err != nil {
		return err
	}
	g.sockets = append(g.sockets, s)
	return g.link.adopt(s)
}

func (g *socketGroup) open(ctx context.Context) (*channel, error) {
	if err := g.turn.enter(ctx, g.link); err != nil {
		return nil, err
	}
	defer g.turn.leave()
	for i := range maxSocketsPerRole {
		if i == len(g.sockets) {
			if err := g.link.redial(ctx, g.grow); err != nil {
				return nil, fmt.Errorf("open another socket, as channel_max is used up: %w", err)
			}
		}
		s := g.sockets[i]
		room := int(s.conn.Config.ChannelMax)
		if s == g.link.home {
			room -= homeReserve
		}
		if s.channels = slices.DeleteFunc(s.channels, (*channel).IsClosed); len(s.channels) >= room {
			continue
		}
		ch, err := s.channel()
		if err == nil {
			s.channels = append(s.channels, ch)
		}
		if !errors.Is(err, amqp091.ErrChannelMax) {
			return ch, err
		}
	}
	return nil, g.link.outOfChannels()
}

// redial runs dial with fresh credentials for the link's host, until ctx or the link ends.
func (l *link) redial(ctx context.Context, dial func(context.Context, *dialer) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	d, err := l.connector.dialer(ctx, l.host)
	if err != nil {
		return err
	}
	return dial(ctx, d)
}

func (l *link) outOfChannels() error {
	return fmt.Errorf("%w: no AMQP channel is free with a channel_max of %d; raise it in the URL and at the broker",
		messaging.ErrInvalid, l.home.conn.Config.ChannelMax)
}

func (l *link) homeChannel() (*channel, error) {
	ch, err := l.home.channel()
	if errors.Is(err, amqp091.ErrChannelMax) {
		return nil, l.outOfChannels()
	}
	return ch, err
}

// call lends f a channel on the home socket for short synchronous work. It
// is f's alone, and a refusal may close it. Only the wait for it heeds ctx.
func (l *link) call(ctx context.Context, f func(*channel) error) (err error) {
	if err := l.calls.enter(ctx, l); err != nil {
		return err
	}
	defer l.calls.leave()
	var ch *channel
	select {
	case ch = <-l.idle:
	default:
	}
	if ch == nil || ch.IsClosed() {
		if ch, err = l.homeChannel(); err != nil {
			return err
		}
	}
	if err = f(ch); !ch.IsClosed() {
		select {
		case l.idle <- ch:
		default:
			ch.close()
		}
	}
	return err
}

// inspect checks passively that a queue exists.
func (l *link) inspect(ctx context.Context, queue string) (q amqp091.Queue, err error) {
	err = l.look(ctx, queue, func(ch *channel) error {
		q, err = ch.inspect(queue)
		return err
	})
	return q, err
}

// look is call for a passive declare. RabbitMQ 4 cuts its refusal to 255
// characters, and closes the socket if that is over 255 bytes, so a name that
// could make it so is looked for on a socket apart.
func (l *link) look(ctx context.Context, name string, f func(*channel) error) error {
	const wording = len("NOT_FOUND - no exchange '' in vhost ''")
	quoted := name + l.connector.vhost
	if len(quoted)+wording <= maxShortString || utf8.RuneCountInString(quoted) == len(quoted) {
		return l.call(ctx, f)
	}
	err := l.callApart(ctx, f)
	if refused(err, amqp091.InternalError) {
		return noSuchName(name)
	}
	return err
}

func (ch *channel) inspect(queue string) (amqp091.Queue, error) {
	if isDirectReply(queue) {
		return amqp091.Queue{}, noSuchName(queue)
	}
	return ch.QueueDeclarePassive(queue, false, false, false, false, nil)
}

// consume starts a consumer that must acknowledge, and returns its tag. It
// spells out the default priority so that a RabbitMQ stream refuses it.
func (ch *channel) consume(queue string, prefetch int) (string, <-chan amqp091.Delivery, error) {
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return "", nil, err
	}
	tag := "ferry-" + newID()
	deliveries, err := ch.Consume(queue, tag, false, false, false, false, Table{argPriority: int32(0)})
	return tag, deliveries, err
}

// syncAcks waits until queue has the channel's acknowledgements. While a
// quorum queue is 32 commands behind, the broker keeps further ones in the
// channel, and closing it loses them. Starting and cancelling a consumer are
// commands that wait their turn.
func (ch *channel) syncAcks(queue string) {
	if tag, _, err := ch.consume(queue, 1); err == nil {
		_ = ch.Cancel(tag, false) // fails only if the channel has closed
	}
}

// onQueue opens a channel and runs f, which uses a queue that may be exclusive
// to the home socket. The channel is left open only if f succeeds.
func (l *link) onQueue(ctx context.Context, f func(*channel) error) error {
	ch, err := l.consuming.open(ctx)
	if err != nil {
		return err
	}
	if err = f(ch); refused(err, amqp091.ResourceLocked) && ch.socket != l.home {
		if ch, err = l.homeChannel(); err != nil {
			return err
		}
		err = f(ch)
	}
	if err != nil {
		ch.close()
	}
	return err
}
