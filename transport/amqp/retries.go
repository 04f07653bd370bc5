package amqp

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"
	"time"

	"github.com/rabbitmq/amqp091-go"
)

// The ladder is the queues in which retries wait, each for delays up to its
// limit. Subscriptions consume them, hold a window of each unacknowledged, and
// move every message back when it is due. Dead-lettering would need no client,
// but stalls on RabbitMQ 3 after a node fails. Sorting by delay bounds how late
// a retry can be when more wait than a window holds.
var ladder = []struct {
	kind  string
	limit time.Duration
}{
	{"retry-2s", 2 * time.Second},
	{"retry-16s", 16 * time.Second},
	{"retry-2m", 128 * time.Second},
	{"retry-long", math.MaxInt64},
}

const (
	minRungWindow = 64
	maxRungWindow = 512
	// longestHold is how long a retry is held before it is published anew, to
	// stay clear of the broker's consumer timeout.
	longestHold = 5 * time.Minute
)

// delayed makes the parcel in which d waits until it is due for queue.
func (c *codec) delayed(d *amqp091.Delivery, queue string, due time.Time) parcel {
	now, rung := time.Now(), 0
	for due.Sub(now) > ladder[rung].limit {
		rung++
	}
	p, life := c.forward(d, ownName(ladder[rung].kind, queue))
	life.write(&p, 0)
	p.set(headerDue, ceilMilli(due))
	if due.Sub(now) > longestHold {
		p.set(headerWake, ceilMilli(now.Add(longestHold)))
	}
	return p
}

// A sleeper is a message from the ladder.
type sleeper struct {
	amqp091.Delivery
	due, wake time.Time
}

func newSleeper(d amqp091.Delivery) *sleeper {
	due, _ := number(d.Headers, headerDue)
	wake, ok := number(d.Headers, headerWake)
	if !ok {
		wake = due
	}
	wake = min(wake, time.Now().Add(longestHold).UnixMilli()) // whatever the writer's clock said
	return &sleeper{d, time.UnixMilli(due), time.UnixMilli(wake)}
}

// wakeUp moves sleepers to queue, or along the ladder if they are not due yet.
// It returns those that it could not move, and why.
func (l *link) wakeUp(ctx context.Context, queue string, sleepers []*sleeper) (failed []*sleeper, err error) {
	var parcels []parcel
	var moved []*sleeper
	for _, s := range sleepers {
		switch {
		case lifetimeOf(&s.Delivery).over():
			_ = s.Ack(false) // if the channel has closed, the message comes again
			continue
		case time.Now().Before(s.due):
			parcels = append(parcels, l.codec.delayed(&s.Delivery, queue, s.due))
		default:
			p, life := l.codec.forward(&s.Delivery, queue)
			life.write(&p, life.left())
			parcels = append(parcels, p)
		}
		moved = append(moved, s)
	}
	for i, sendErr := range l.sendMoved(ctx, parcels) {
		if sendErr != nil {
			failed, err = append(failed, moved[i]), sendErr
		} else {
			_ = moved[i].Ack(false)
		}
	}
	return failed, err
}

// awaitRetries serves one rung until ctx or its consumer ends. A move under way
// outlasts ctx, so that stopping makes no duplicate.
func (s *stream) awaitRetries(ctx context.Context, deliveries <-chan amqp091.Delivery) error {
	var sleepers []*sleeper // soonest first
	awakeBy := func(t time.Time) int {
		return sort.Search(len(sleepers), func(i int) bool { return sleepers[i].wake.After(t) })
	}
	add := func(z *sleeper) { sleepers = slices.Insert(sleepers, awakeBy(z.wake), z) }
	timer := stoppedTimer()
	defer timer.Stop()
	for failing := false; ; {
		if len(sleepers) > 0 { // never at once, so that a burst is moved together
			timer.Reset(max(time.Until(sleepers[0].wake), 100*time.Microsecond))
		}
		select {
		case <-ctx.Done():
			return nil
		case d, ok := <-deliveries:
			if !ok {
				return errors.New("the broker ended their consumer")
			}
			add(newSleeper(d))
		case <-timer.C:
			n := awakeBy(time.Now())
			failed, err := s.link.wakeUp(s.work, s.src.Queue, sleepers[:n])
			sleepers = slices.Delete(sleepers, 0, n)
			for _, z := range failed {
				z.wake = time.Now().Add(movePause)
				add(z)
			}
			if !failing {
				s.link.warn(fmt.Sprintf("a retry is due for queue %q, and keeps waiting", s.src.Queue), err)
			}
			failing = err != nil
		}
	}
}

// sweep brings back the due retries of a queue that no subscription is serving,
// and counts its suspects.
func (l *link) sweep(ctx context.Context, queue string) (suspects int, err error) {
	for i, name := range sideQueues(queue) {
		q, err := l.inspect(ctx, name)
		switch {
		case missing(err) || refused(err, amqp091.AccessRefused):
			return suspects, nil
		case err != nil:
			return 0, err
		case i == 0:
			suspects = q.Messages
		case q.Messages > 0 && q.Consumers == 0 && !l.blocked():
			if err := l.sweepRung(ctx, queue, name); err != nil {
				return 0, err
			}
		}
	}
	return suspects, nil
}

func (l *link) sweepRung(ctx context.Context, queue, rung string) error {
	return l.browse(ctx, rung, minRungWindow, func(page []amqp091.Delivery) (int, bool, error) {
		var awake []*sleeper
		for _, d := range page {
			if z := newSleeper(d); !z.wake.After(time.Now()) {
				awake = append(awake, z)
			}
		}
		failed, err := l.wakeUp(ctx, queue, awake)
		l.warn(fmt.Sprintf("a retry is due for queue %q, and keeps waiting", queue), err)
		moved := len(awake) - len(failed)
		return moved, moved > 0, nil
	})
}
