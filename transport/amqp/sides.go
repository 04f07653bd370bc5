package amqp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	// suspectPoll is how often a stream looks for suspects that others left.
	suspectPoll = 2 * time.Second
	// renewEvery is how often an expiring side queue that has no consumer is
	// used, to keep it.
	renewEvery = 15 * time.Second
)

// sideQueues lists the queues, but for dead letters, that are made together
// on a queue's first retry or suspect. The first is made last and deleted
// first, so it stands for all.
func sideQueues(queue string) []string {
	names := []string{suspectQueue(queue)}
	for _, r := range ladder {
		names = append(names, ownName(r.kind, queue))
	}
	return names
}

// sides looks after the side queues of a stream's queue: it makes them when
// they are first needed, and from then on brings retries back when due.
type sides struct {
	stream  *stream
	expires time.Duration // zero if they last
	made    [2]bool       // the mover has seen to sideQueues, and to the dead letters

	// making ends when Close stops waiting, after which the queue may be deleted.
	making     context.Context
	stopMaking context.CancelFunc

	renewed  atomic.Int64 // when they were last made or renewed, in Unix nanoseconds
	appeared signal
	stopping context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup
	done     chan struct{}
}

func newSides(s *stream) *sides {
	d := &sides{stream: s, expires: sideExpiry(&s.src), appeared: newSignal(), done: make(chan struct{})}
	d.stopping, d.stop = context.WithCancel(s.work)
	d.making, d.stopMaking = context.WithCancel(s.work)
	close(d.done)
	return d
}

// sideExpiry is how long side queues outlast their use: for ever, unless the
// queue itself goes with its consumer, and then a little longer than it does.
func sideExpiry(src *driver.Source) time.Duration {
	if src.Kind == driver.Temporary {
		return driver.TemporaryQueueLife + renewEvery
	}
	if q := declaredForm(src); q.Exclusive || q.AutoDelete || q.Expires > 0 {
		return max(q.Expires, driver.TemporaryQueueLife) + renewEvery
	}
	return 0
}

// declaredForm is what a subscription's Topology says of its queue, if anything.
func declaredForm(src *driver.Source) messaging.Queue {
	for _, q := range src.Subscription.Topology.Queues {
		if q.Name == "" && src.Subscription.Queue == "" {
			return messaging.Queue{Exclusive: true}
		}
		if q.Name == src.Queue {
			return q
		}
	}
	return messaging.Queue{}
}

func (l *link) noticeSideQueues(queue string) {
	for _, s := range l.liveStreams(func(s *stream) bool { return s.src.Queue == queue }) {
		s.sides.appeared.raise()
	}
}

// provide makes the queues that moves lead to, unless it has already and is
// not told to again, and sets each move's err.
func (d *sides) provide(moves []*move, again bool) {
	if again {
		d.made = [2]bool{}
	}
	s := d.stream
	var errs [2]error
	for _, m := range moves {
		part := 0
		if m.to == toDead && d.expires == 0 { // an expiring one comes with the others, to be renewed
			part = 1
		}
		switch {
		case d.made[part] || errs[part] != nil || d.making.Err() != nil:
		case part == 1:
			errs[part] = s.link.run(d.making, func() error { return s.link.ensureOwn(d.making, deadQueue(s.src.Queue), 0) })
		default:
			errs[part] = d.ensure(again)
		}
		m.err, d.made[part] = errs[part], errs[part] == nil
	}
}

// ensureOwn looks first, so that a user who may not declare can use what an
// administrator has.
func (l *link) ensureOwn(ctx context.Context, queue string, expires time.Duration) error {
	if _, err := l.inspect(ctx, queue); !missing(err) {
		return err
	}
	return l.declareOwn(ctx, queue, expires)
}

// ensure makes the side queues and tells the queue's consumers. It tells them
// of ones that it finds too, since whoever made those may not have.
func (d *sides) ensure(force bool) error {
	s, l := d.stream, d.stream.link
	err := l.run(d.making, func() error {
		if _, err := l.inspect(d.making, suspectQueue(s.src.Queue)); !missing(err) && !force {
			return err
		}
		return d.declare()
	})
	if err != nil {
		return err
	}
	l.noticeSideQueues(s.src.Queue)
	l.warn(fmt.Sprintf("tell the other consumers of queue %q about its retries", s.src.Queue), l.announceSideQueues(s.work, s.src.Queue))
	return nil
}

func (d *sides) declare() error {
	s := d.stream
	names := sideQueues(s.src.Queue)
	if d.expires > 0 {
		names = append(names, deadQueue(s.src.Queue))
	}
	if declaredForm(&s.src).Exclusive {
		s.link.mortal.Store(s.src.Queue, nil)
	}
	d.renewed.Store(time.Now().UnixNano())
	for _, name := range slices.Backward(names) {
		if err := s.link.declareOwn(d.making, name, d.expires); err != nil {
			return err
		}
	}
	return nil
}

func (d *sides) start() {
	d.done = make(chan struct{})
	d.running.Go(func() {
		defer close(d.done)
		s, l := d.stream, d.stream.link
		for tended := false; d.stopping.Err() == nil; {
			err := d.findSuspects()
			if missing(err) && tended {
				err = d.repair()
			}
			if missing(err) || refused(err, amqp091.AccessRefused) {
				select {
				case <-d.appeared:
				case <-d.stopping.Done():
				}
				continue
			}
			if err == nil {
				err, tended = d.tend(), true
			}
			if err != nil && l.sleep(d.stopping, movePause) == nil && !missing(err) {
				l.warn(fmt.Sprintf("wait for the retries of queue %q", s.src.Queue), err)
			}
		}
	})
}

// repair makes the side queues again if a retry queue has outlasted the one
// that stands for all, since movers still find it. If none has, they are missing.
func (d *sides) repair() (err error) {
	s := d.stream
	for _, r := range ladder {
		if _, err = s.link.inspect(d.stopping, ownName(r.kind, s.src.Queue)); err == nil {
			return d.declare()
		} else if !missing(err) {
			break
		}
	}
	return err
}

func (d *sides) findSuspects() error {
	s := d.stream
	q, err := s.link.inspect(d.stopping, suspectQueue(s.src.Queue))
	if q.Messages > 0 {
		s.request(func(r *requests) { r.suspects = true })
	}
	return err
}

// tend consumes the retry queues until it is stopped, or one of them fails.
func (d *sides) tend() error {
	s, l := d.stream, d.stream.link
	ch, err := l.consuming.open(d.stopping)
	if err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(d.stopping)
	var rungs sync.WaitGroup
	var tags []string
	defer func() {
		fail(nil)
		rungs.Wait()
		for _, tag := range tags {
			_ = ch.Cancel(tag, false) // as syncAcks does
		}
		ch.close()
	}()
	for _, r := range ladder {
		tag, deliveries, err := ch.consume(ownName(r.kind, s.src.Queue), min(max(s.src.Prefetch, minRungWindow), maxRungWindow))
		if missing(err) && d.findSuspects() == nil { // it alone was deleted
			return errors.Join(err, d.declare())
		} else if err != nil {
			return err
		}
		tags = append(tags, tag)
		rungs.Go(func() { fail(s.awaitRetries(ctx, deliveries)) })
	}
	for {
		if d.expires > 0 && time.Since(time.Unix(0, d.renewed.Load())) > renewEvery-suspectPoll {
			d.renewed.Store(time.Now().UnixNano())
			l.warn(fmt.Sprintf("keep the dead letters of queue %q", s.src.Queue), d.renew(ctx))
		}
		if l.sleep(ctx, suspectPoll) != nil {
			return context.Cause(ctx)
		}
		if err := d.findSuspects(); err != nil {
			return err
		}
	}
}

// renew restarts the expiry of the side queues that have no consumer. For a
// quorum queue only a get does that.
func (d *sides) renew(ctx context.Context) error {
	s, l := d.stream, d.stream.link
	if err := l.browsing.enter(ctx, l); err != nil {
		return err
	}
	defer l.browsing.leave()
	for _, name := range []string{suspectQueue(s.src.Queue), deadQueue(s.src.Queue)} {
		q, err := l.inspect(ctx, name)
		if err == nil && (q.Messages == 0 || name != suspectQueue(s.src.Queue)) { // the stream gets suspects, and a touch would count as a loss
			err = l.touch(ctx, q)
		}
		if err != nil && !missing(err) {
			return err
		}
	}
	return nil
}

// touch gets a message, if there is one, and waits until it is back.
func (l *link) touch(ctx context.Context, q amqp091.Queue) error {
	err := l.call(ctx, func(ch *channel) error {
		d, ok, err := ch.Get(q.Name, false)
		if ok {
			return d.Nack(false, true)
		}
		return err
	})
	if err == nil {
		_, err = l.poll(ctx, q.Name, func(now amqp091.Queue) bool { return now.Messages >= q.Messages })
	}
	return err
}

// removeOrphans deletes the side queues of the queues that are about to go with
// the link. An auto-delete queue's are left to expire: it goes first, and they
// may by then be serving its successor.
func (l *link) removeOrphans(ctx context.Context) error {
	for queue := range l.mortal.Range {
		if err := l.deleteSides(ctx, queue.(string)); err != nil {
			return err
		}
	}
	return nil
}

func (l *link) deleteSides(ctx context.Context, queue string) error {
	l.mortal.Delete(queue)
	err := l.classify(l.deleteQueues(ctx, append(sideQueues(queue), deadQueue(queue))...))
	if errors.Is(err, messaging.ErrUnauthorized) { // who may not delete them could not make them
		return nil
	}
	return err
}
