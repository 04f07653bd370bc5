package amqp

import (
	"context"
	"fmt"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
)

// A log is what RabbitMQ calls a stream. Ferry reads none: a consumer would
// skip what came while its link was down, and a get, nack or purge closes the
// socket. AMQP cannot ask for a queue's type, but only a log refuses this
// consumer argument by name.
const argPriority = "x-priority"

var errLog = fmt.Errorf("%w: reading a RabbitMQ stream; use a channel from amqp.Acquire", messaging.ErrUnsupported)

func isLog(err error) bool {
	return refused(err, amqp091.PreconditionFailed, "'"+argPriority+"'") &&
		refused(err, amqp091.PreconditionFailed, "of queue type rabbit_stream_queue")
}

// refuseLog offers queue a consumer that every kind of queue turns down, each
// in its own words.
func (l *link) refuseLog(ctx context.Context, queue string) error {
	if _, passed := l.notLogs.Load(queue); passed {
		return nil
	}
	err := l.call(ctx, func(ch *channel) error {
		defer ch.close()
		_, err := ch.Consume(queue, "", false, false, false, false, Table{argPriority: "is this a stream?"})
		return err
	})
	if err != nil && (isLog(err) || !refused(err, amqp091.PreconditionFailed)) {
		return err
	}
	l.notLogs.Store(queue, nil)
	return nil
}
