package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	neturl "net/url"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/messaging"
)

// A workQueue is a connection with the benchmark's queue declared, for trials
// that are not a steady flow.
type workQueue struct {
	client
	conn      messaging.Connection
	url       string
	publisher messaging.Publisher
	tally     tally
}

func withWorkQueue(measure func(context.Context, *workQueue) (result, error)) trial {
	return func(ctx context.Context, url string, _ time.Duration) (r result, err error) {
		q := &workQueue{url: url}
		defer func() { err = errors.Join(err, q.close()) }()
		if q.conn, err = (ferry{}).open(ctx, &q.client, url); err != nil {
			return r, err
		}
		q.publisher, err = q.conn.Publisher(ctx, messaging.PublisherConfig{Topology: messaging.Topology{Queues: []messaging.Queue{{Name: queueName}}}})
		if err != nil {
			return r, err
		}
		q.onClose(func() error { return q.conn.Admin().DeleteQueue(ctx, queueName) })
		return measure(ctx, q)
	}
}

// fill publishes n messages, a multiple of 500.
func (q *workQueue) fill(ctx context.Context, n int) error {
	l := load{batch: 500}.withDefaults()
	publish, tickets := ferry{}.publisher(q.publisher, messaging.Message{Queue: queueName}, l), make([]ticket, l.batch)
	for id := 0; id < n; {
		for i := range tickets {
			id++
			tickets[i].ID = uint64(id)
			q.tally.publishedSum.Add(hash(uint64(id)))
		}
		if err := publish(ctx, tickets); err != nil {
			return err
		}
	}
	q.tally.published.Add(int64(n))
	return nil
}

// drain settles all that was published with status.
func (q *workQueue) drain(ctx context.Context, status messaging.ConsumerStatus) error {
	q.tally.handled.Store(0)
	q.tally.handledSum.Store(0)
	sub, err := subscribe(ctx, q.conn, messaging.SubscriptionConfig{Queue: queueName, Prefetch: prefetch},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			q.tally.handle(ticketIn(d.Body))
			return status, nil
		})
	if err != nil {
		return err
	}
	return errors.Join(q.tally.await(ctx, 0), sub.Close(ctx), q.tally.verify())
}

func backlog(n int) trial {
	return withWorkQueue(func(ctx context.Context, q *workQueue) (result, error) {
		m := startMeter()
		if err := q.fill(ctx, n); err != nil {
			return result{}, err
		}
		err := q.drain(ctx, messaging.Ack)
		return m.read(n, nil), err
	})
}

func replay(n int) trial {
	return withWorkQueue(func(ctx context.Context, q *workQueue) (result, error) {
		if err := errors.Join(q.fill(ctx, n), q.drain(ctx, messaging.Drop)); err != nil {
			return result{}, err
		}
		m := startMeter()
		if _, err := q.conn.Admin().Replay(ctx, queueName); err != nil {
			return result{}, err
		}
		return m.read(n, nil), q.drain(ctx, messaging.Ack)
	})
}

// publishLines times the command, whose allocations cannot be seen from here.
var publishLines = withWorkQueue(func(ctx context.Context, q *workQueue) (result, error) {
	const lines = 100_000
	dir, err := os.MkdirTemp("", "ferry-bench-")
	if err != nil {
		return result{}, err
	}
	defer os.RemoveAll(dir)
	command := filepath.Join(dir, "ferry")
	build := exec.CommandContext(ctx, "go", "build", "-C", "..", "-o", command, "./cmd/ferry")
	if out, err := build.CombinedOutput(); err != nil {
		return result{}, fmt.Errorf("%w: %s", err, out)
	}
	publish := exec.CommandContext(ctx, command, "publish", "--url", q.url, "--queue", queueName)
	publish.Stdin = bytes.NewReader(bytes.Repeat(append(bytes.Repeat([]byte("x"), 256), '\n'), lines))
	start := time.Now()
	if out, err := publish.CombinedOutput(); err != nil {
		return result{}, fmt.Errorf("%w: %s", err, out)
	}
	r := result{rate: lines / time.Since(start).Seconds(), cpu: (publish.ProcessState.UserTime() + publish.ProcessState.SystemTime()).Seconds() / lines}
	if purged, err := q.conn.Admin().Purge(ctx, queueName); err != nil || purged != lines {
		return r, errors.Join(err, fmt.Errorf("%d of %d lines arrived", purged, lines))
	}
	return r, nil
})

// timeEach reports how long each of n operations takes as their latency.
func timeEach(n int, operation func(i int) error, between func()) (result, error) {
	m := startMeter()
	var times []float64
	for i := range n {
		between()
		start := time.Now()
		if err := operation(i); err != nil {
			return result{}, err
		}
		times = append(times, time.Since(start).Seconds())
	}
	return m.read(n, times), nil
}

var subscribing = withWorkQueue(func(ctx context.Context, q *workQueue) (result, error) {
	return timeEach(100, func(i int) error {
		_, err := subscribe(ctx, q.conn, messaging.SubscriptionConfig{Topic: fmt.Sprintf("bench/%d/+", i), Group: "g"}, acknowledge)
		return err
	}, func() {})
})

// recovering cuts a consumer's link, and times it until it handles a new message.
var recovering = withWorkQueue(func(ctx context.Context, q *workQueue) (result, error) {
	url, err := neturl.Parse(q.url)
	if err != nil {
		return result{}, err
	}
	proxy, err := faultnet.New(url.Host)
	if err != nil {
		return result{}, err
	}
	defer proxy.Close()
	url.Host = proxy.Addr()
	conn, err := ferry{}.open(ctx, &q.client, url.String())
	if err != nil {
		return result{}, err
	}
	defer conn.Close(ctx)
	handled := make(chan struct{}, 1)
	_, err = subscribe(ctx, conn, messaging.SubscriptionConfig{Queue: queueName}, func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
		handled <- struct{}{}
		return messaging.Ack, nil
	})
	if err != nil {
		return result{}, err
	}
	// A link that has lasted over a second is replaced with the shortest backoff.
	return timeEach(5, func(int) error {
		proxy.Cut()
		if err := q.publisher.Publish(ctx, messaging.Message{Queue: queueName}); err != nil {
			return err
		}
		select {
		case <-handled:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}, func() { time.Sleep(1100 * time.Millisecond) })
})
