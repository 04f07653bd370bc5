package amqp

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	deadLetterPage = 1000
	// listingDepth is how many dead letters a limited listing reads at least.
	// Reading shuffles a queue, so the oldest need not be the very first.
	listingDepth = 10_000
)

func diedAt(d *amqp091.Delivery) int64 {
	at, _ := number(d.Headers, headerDeadAt)
	return at
}

func (l *link) browseDead(ctx context.Context, queue string, read pageReader) error {
	if _, err := l.inspect(ctx, queue); err != nil {
		return err
	}
	return l.browse(ctx, deadQueue(queue), deadLetterPage, read)
}

func (l *link) DeadLetters(ctx context.Context, queue string, limit int) ([]messaging.DeadLetter, error) {
	return await(ctx, l, func() ([]messaging.DeadLetter, error) {
		var letters []messaging.DeadLetter
		keepOldest := func() {
			slices.SortStableFunc(letters, func(a, b messaging.DeadLetter) int { return a.At.Compare(b.At) })
			if limit > 0 && len(letters) > limit {
				letters = slices.Delete(letters, limit, len(letters))
			}
		}
		read := 0
		err := l.browseDead(ctx, queue, func(page []amqp091.Delivery) (int, bool, error) {
			for i := range page {
				letters = append(letters, l.deadLetter(&page[i]))
			}
			if limit > 0 && len(letters) > 2*limit {
				keepOldest()
			}
			read += len(page)
			return 0, limit <= 0 || read < max(limit, listingDepth), nil
		})
		if err != nil {
			return nil, err
		}
		keepOldest()
		return letters, nil
	}, nil)
}

func (l *link) deadLetter(d *amqp091.Delivery) messaging.DeadLetter {
	var in driver.Inbound
	l.codec.decode(d, true, &in)
	return messaging.DeadLetter{
		Message:  in.Message,
		From:     in.From,
		Reason:   text(d.Headers, headerReason),
		Attempts: in.Attempt,
		At:       time.Unix(0, diedAt(d)),
	}
}

func (l *link) Replay(ctx context.Context, queue string, ids ...string) (int, error) {
	return l.removeDead(ctx, queue, ids, func(letters []amqp091.Delivery) []error {
		parcels := make([]parcel, len(letters))
		for i := range letters {
			p, life := l.codec.forward(&letters[i], queue)
			delete(p.Headers, headerAttempt)
			lifetime{call: life.call}.write(&p, 0)
			parcels[i] = p
		}
		return l.sendMoved(ctx, parcels)
	})
}

func (l *link) Discard(ctx context.Context, queue string, ids ...string) (int, error) {
	if len(ids) > 0 {
		return l.removeDead(ctx, queue, ids, func(letters []amqp091.Delivery) []error { return make([]error, len(letters)) })
	}
	return await(ctx, l, func() (int, error) {
		if _, err := l.inspect(ctx, queue); err != nil {
			return 0, err
		}
		if err := l.browsing.enter(ctx, l); err != nil {
			return 0, err
		}
		defer l.browsing.leave()
		n, err := l.purge(ctx, deadQueue(queue))
		if missing(err) {
			return 0, nil
		}
		return n, err
	}, nil)
}

// removeDead deletes the dead letters with these IDs, or all, for which
// dispose gives no error. It counts them even if it is cut short.
func (l *link) removeDead(ctx context.Context, queue string, ids []string, dispose func([]amqp091.Delivery) []error) (int, error) {
	chosen := make(map[string]bool, len(ids))
	for _, id := range ids {
		chosen[id] = true
	}
	var total atomic.Int64
	err := l.run(ctx, func() error {
		return l.browseDead(ctx, queue, func(page []amqp091.Delivery) (removed int, more bool, failure error) {
			page = slices.DeleteFunc(slices.Clone(page), func(d amqp091.Delivery) bool { return len(ids) > 0 && !chosen[d.MessageId] })
			slices.SortStableFunc(page, func(a, b amqp091.Delivery) int { return cmp.Compare(diedAt(&a), diedAt(&b)) })
			for i, err := range dispose(page) {
				if err == nil {
					err = page[i].Ack(false)
				}
				if err == nil {
					removed++
				} else if failure == nil {
					failure = fmt.Errorf("dead letter %q: %w", page[i].MessageId, l.classify(err))
				}
			}
			total.Add(int64(removed))
			return removed, true, failure
		})
	})
	return int(total.Load()), err
}
