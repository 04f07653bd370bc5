package amqp

import (
	"context"
	"fmt"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
)

// goodbyePatience bounds the polite close of a raw socket.
const goodbyePatience = time.Second

// Acquire opens a raw amqp091-go channel to conn's broker, waiting during an
// outage. The channel has a socket to itself, so nothing done on it can hurt
// conn's own traffic; keep it rather than acquire one for each use.
//
// It is never repaired. It closes, as its NotifyClose reports, when the broker
// refuses something on it, or conn loses its link or is closed. Closing it
// frees the socket. On another transport the error is ErrUnsupported.
func Acquire(ctx context.Context, conn messaging.Connection) (*amqp091.Channel, error) {
	current, err := transport.Link(ctx, conn)
	if err != nil {
		return nil, fmt.Errorf("amqp: acquire a channel: %w", err)
	}
	l, ok := current.(*link)
	if !ok {
		return nil, fmt.Errorf("amqp: acquire a channel: %w: the connection is not to RabbitMQ", messaging.ErrUnsupported)
	}
	ch, err := await(ctx, l, func() (*channel, error) { return l.rawChannel(ctx) }, (*channel).close)
	if err != nil {
		return nil, fmt.Errorf("amqp: acquire a channel: %w", err)
	}
	return ch.Channel, nil
}

// rawChannel opens a channel on a socket that lasts as long as it and the link do.
func (l *link) rawChannel(ctx context.Context) (ch *channel, err error) {
	err = l.redial(ctx, func(ctx context.Context, d *dialer) error {
		s, err := d.dial(ctx, roleRaw)
		if err != nil {
			return err
		}
		defer context.AfterFunc(ctx, s.wire.drop)()
		if ch, err = s.channel(); err != nil {
			s.drop()
			return err
		}
		owned := l.spawn(func() {
			select {
			case <-ch.closed: //nolint:errcheck // the reason is for the channel's user
			case <-l.Done():
			}
			goodbye, cancel := context.WithTimeout(l.ctx, goodbyePatience)
			defer cancel()
			s.close(goodbye)
		})
		if !owned {
			s.drop()
			return l.downError()
		}
		return nil
	})
	return ch, err
}

// callApart is call for work whose refusal may close the whole socket.
func (l *link) callApart(ctx context.Context, f func(*channel) error) error {
	ch, err := l.rawChannel(ctx)
	if err != nil {
		return err
	}
	defer ch.close()
	return f(ch)
}
