package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// A load is a flow of messages, the same for every library.
type load struct {
	publishers int           // goroutines; 1 if zero
	batch      int           // messages in a call; 1 if zero
	size       int           // of a body; 256 if zero
	copies     int           // deliveries of each message; 1 if zero
	pause      time.Duration // between a publisher's calls
	sample     int           // latency is taken from one message in this many; all if zero
	window     int           // deliveries outstanding, past which publishers wait; 16,384 if zero
}

const maxWindowBytes = 64 << 20

// A ticket identifies a message, and fills the first 16 bytes of its body.
type ticket struct {
	ID   uint64
	Sent time.Duration // since the tally began; 0 if not sampled
}

func (t ticket) write(body []byte) []byte {
	binary.LittleEndian.PutUint64(body, t.ID)
	binary.LittleEndian.PutUint64(body[8:], uint64(t.Sent))
	return body
}

func ticketIn(body []byte) ticket {
	return ticket{binary.LittleEndian.Uint64(body), time.Duration(binary.LittleEndian.Uint64(body[8:]))}
}

// A client is one library, connected and consuming.
type client struct {
	// newPublisher is called once for each publishing goroutine.
	newPublisher func() publishFunc
	cleanups     []func() error
}

type publishFunc func(ctx context.Context, tickets []ticket) error

// A library connects c to a broker, and passes what it consumes to handled.
type library func(ctx context.Context, c *client, url string, l load, handled func(ticket)) error

func (c *client) onClose(f func() error) { c.cleanups = append(c.cleanups, f) }

func (c *client) close() (err error) {
	for _, cleanup := range slices.Backward(c.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}

// A tally compares what was handled with what was published, by count and by a
// sum of hashed IDs, so that a duplicate cannot hide a loss.
type tally struct {
	began        time.Time
	published    atomic.Int64
	publishedSum atomic.Uint64
	_            [64]byte // keeps the two sides off one cache line
	handled      atomic.Int64
	handledSum   atomic.Uint64

	mu        sync.Mutex
	latencies []float64
}

func hash(id uint64) uint64 {
	id *= 0x9e3779b97f4a7c15
	return id ^ id>>29
}

func (t *tally) handle(k ticket) {
	if k.Sent != 0 {
		latency := time.Since(t.began) - k.Sent
		t.mu.Lock()
		t.latencies = append(t.latencies, latency.Seconds())
		t.mu.Unlock()
	}
	t.handledSum.Add(hash(k.ID))
	t.handled.Add(1)
}

// await waits until at most outstanding deliveries are unhandled.
func (t *tally) await(ctx context.Context, outstanding int) error {
	const stallLimit = 30 * time.Second
	var progressed time.Time
	for last := int64(-1); ; time.Sleep(200 * time.Microsecond) {
		handled := t.handled.Load()
		missing := t.published.Load() - handled
		switch {
		case missing <= int64(outstanding):
			return nil
		case handled != last:
			last, progressed = handled, time.Now()
		case ctx.Err() != nil:
			return ctx.Err()
		case time.Since(progressed) > stallLimit:
			return fmt.Errorf("%d messages were lost", missing)
		}
	}
}

func (t *tally) verify() error {
	if t.handled.Load() != t.published.Load() || t.handledSum.Load() != t.publishedSum.Load() {
		return fmt.Errorf("%d messages were published and %d handled, and they are not the same ones", t.published.Load(), t.handled.Load())
	}
	return nil
}

func (l load) withDefaults() load {
	l.publishers, l.batch, l.copies = cmp.Or(l.publishers, 1), cmp.Or(l.batch, 1), cmp.Or(l.copies, 1)
	l.size, l.sample = cmp.Or(l.size, 256), cmp.Or(l.sample, 1)
	l.window = min(cmp.Or(l.window, 1<<14), maxWindowBytes/l.size)
	return l
}

// on returns the trial that puts the load through a library. It is timed from
// the first publish until the last message is handled, after a warm-up.
func (l load) on(connect library) trial {
	l = l.withDefaults()
	return func(ctx context.Context, url string, duration time.Duration) (r result, err error) {
		t, c := &tally{began: time.Now()}, new(client)
		defer func() { err = errors.Join(err, c.close()) }()
		if err := connect(ctx, c, url, l, t.handle); err != nil {
			return r, err
		}
		publishers := make([]publishFunc, l.publishers)
		for i := range publishers {
			publishers[i] = c.newPublisher()
		}
		if err := l.flow(ctx, t, publishers, duration/10); err != nil {
			return r, err
		}
		warmUp := t.handled.Load()
		t.latencies = t.latencies[:0]

		m := startMeter()
		if err := l.flow(ctx, t, publishers, duration); err != nil {
			return r, err
		}
		return m.read(int(t.handled.Load()-warmUp), t.latencies), nil
	}
}

// flow publishes for a time, then waits until every message has been handled.
func (l load) flow(ctx context.Context, t *tally, publishers []publishFunc, duration time.Duration) error {
	var over atomic.Bool
	defer time.AfterFunc(duration, func() { over.Store(true) }).Stop()
	var group errgroup.Group
	first := uint64(t.published.Load()) // IDs of an earlier flow are below it
	for i, publish := range publishers {
		group.Go(func() error { return l.publish(ctx, t, publish, uint64(i)<<40|first, &over) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if err := t.await(ctx, 0); err != nil {
		return err
	}
	return t.verify()
}

func (l load) publish(ctx context.Context, t *tally, publish publishFunc, id uint64, over *atomic.Bool) error {
	tickets := make([]ticket, l.batch)
	noDeadline := context.Background() // as most callers have
	var sum uint64
	defer func() { t.publishedSum.Add(sum * uint64(l.copies)) }()
	for {
		for i := range tickets {
			id++
			tickets[i] = ticket{ID: id}
			if id%uint64(l.sample) == 0 {
				tickets[i].Sent = time.Since(t.began)
			}
			sum += hash(id)
		}
		t.published.Add(int64(l.batch * l.copies))
		if err := publish(noDeadline, tickets); err != nil || over.Load() {
			return err
		}
		if l.pause > 0 {
			time.Sleep(l.pause)
		}
		if err := t.await(ctx, l.window); err != nil {
			return err
		}
	}
}

// oneByOne makes a publishFunc for a library that has no batches.
func oneByOne(publish func(context.Context, ticket) error) publishFunc {
	return func(ctx context.Context, tickets []ticket) error {
		for _, k := range tickets {
			if err := publish(ctx, k); err != nil {
				return err
			}
		}
		return nil
	}
}
