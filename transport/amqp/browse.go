package amqp

import (
	"context"
	"time"

	"github.com/rabbitmq/amqp091-go"
)

const (
	pageBytes = 32 << 20
	// browseIdle is how long a page waits for a message before it asks whether
	// another reader has taken the rest.
	browseIdle = 250 * time.Millisecond
	// An empty queue may just mean messages on their way, so it is believed
	// after this many looks, and sooner if another reader is seen.
	browseLooks = 12
)

// A pageReader sees some of a queue's messages. It reports how many of them it
// has acknowledged, and whether it wants more.
type pageReader func(page []amqp091.Delivery) (removed int, more bool, err error)

// browse shows read the messages that a queue of Ferry's has now, at most
// pageSize at a time, and then puts back those that read left. A missing queue
// is an empty one.
func (l *link) browse(ctx context.Context, queue string, pageSize int, read pageReader) error {
	if err := l.browsing.enter(ctx, l); err != nil {
		return err
	}
	defer l.browsing.leave()
	q, err := l.inspect(ctx, queue)
	if missing(err) {
		return nil
	} else if err != nil || q.Messages == 0 {
		return err
	}
	ch, err := l.consuming.open(ctx)
	if err != nil {
		return err
	}
	unread, removed := q.Messages, 0
	for size, more := min(pageSize, 16), true; more && unread > 0 && err == nil; {
		want := min(size, unread)
		var page []amqp091.Delivery
		if page, err = ch.takePage(ctx, queue, want); err != nil {
			break
		}
		var n int
		n, more, err = read(page)
		unread, removed, more = unread-len(page), removed+n, more && len(page) == want
		size = nextPageSize(page, pageSize)
	}
	if removed > 0 {
		ch.syncAcks(queue)
	}
	ch.close()
	// The next reader must find them all again.
	_, pollErr := l.poll(l.ctx, queue, func(now amqp091.Queue) bool {
		return now.Messages >= q.Messages-removed && now.Consumers <= q.Consumers
	})
	if err == nil && !missing(pollErr) {
		return pollErr
	}
	return err
}

// nextPageSize keeps a page of messages like these within pageBytes.
func nextPageSize(page []amqp091.Delivery, most int) int {
	largest := 1
	for i := range page {
		largest = max(largest, len(page[i].Body))
	}
	return min(max(pageBytes/largest, 1), most)
}

// takePage takes n messages, or all that there are. A consumer is far
// quicker than n gets.
func (ch *channel) takePage(ctx context.Context, queue string, n int) ([]amqp091.Delivery, error) {
	tag, deliveries, err := ch.consume(queue, n)
	if err != nil {
		return nil, err
	}
	page := make([]amqp091.Delivery, 0, n)
	for empty := 0; len(page) < n && empty < browseLooks; {
		select {
		case d, ok := <-deliveries:
			if !ok {
				return nil, amqp091.ErrClosed
			}
			page, empty = append(page, d), 0
		case <-time.After(browseIdle):
			q, err := ch.inspect(queue)
			if err != nil {
				return nil, err
			}
			if q.Messages == 0 && q.Consumers > 1 {
				empty += browseLooks / 2
			} else if q.Messages == 0 {
				empty++
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	if err := ch.Cancel(tag, false); err != nil {
		return nil, err
	}
	for d := range deliveries {
		page = append(page, d)
	}
	return page, nil
}
