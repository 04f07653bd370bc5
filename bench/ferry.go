package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"golang.org/x/sync/errgroup"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/messaging/otel"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all"
)

const (
	queueName = "bench"
	topicName = "bench/hot/reading"
	// prefetch is what a library gets, unless it runs on its defaults or does better with no limit.
	prefetch = 512
)

// ferry is a way to use Ferry. The zero value is one work queue on the defaults.
type ferry struct {
	prefetch, concurrency int
	unconfirmed           bool          // NoConfirm and NoAck, on a topic
	headers, keys         int           // on each message; in use
	wildcards             int           // idle subscriptions beside the busy one
	work                  time.Duration // in the handler
	retryEvery            uint64        // one message in this many fails once
	typed, traced         bool
}

// A reading is the JSON body of typed and tyo-mq runs.
type reading struct {
	ticket
	Text string
}

func newReading(l load) reading { return reading{Text: strings.Repeat("x", max(l.size-50, 0))} }

// open connects, to be closed with c.
func (f ferry) open(ctx context.Context, c *client, url string) (messaging.Connection, error) {
	cfg := transport.Config{URL: url, OnEvent: func(messaging.Event) {}}
	if f.traced {
		tracer := sdktrace.NewTracerProvider(sdktrace.WithBatcher(tracetest.NewNoopExporter()))
		c.onClose(func() error { return tracer.Shutdown(ctx) })
		tracing, err := otel.Middleware(otel.Config{
			TracerProvider: tracer,
			MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader())),
		})
		if err != nil {
			return nil, err
		}
		cfg.Middleware = []messaging.Middleware{tracing}
	}
	conn, err := cfg.Open(ctx)
	if err == nil {
		c.onClose(func() error { return conn.Close(ctx) })
	}
	return conn, err
}

func subscribe(ctx context.Context, conn messaging.Connection, cfg messaging.SubscriptionConfig, h messaging.Handler) (messaging.Subscription, error) {
	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
	if err != nil {
		return nil, err
	}
	return consumer.Subscribe(ctx, cfg, h)
}

// deleteOnClose frees a queue's memory, which a memory broker keeps otherwise.
func deleteOnClose(ctx context.Context, c *client, conn messaging.Connection, sub messaging.Subscription) {
	c.onClose(func() error { return errors.Join(sub.Close(ctx), conn.Admin().DeleteQueue(ctx, sub.Queue())) })
}

func (f ferry) connect(ctx context.Context, c *client, url string, l load, handled func(ticket)) error {
	conn, err := f.open(ctx, c, url)
	if err != nil {
		return err
	}
	cfg := messaging.SubscriptionConfig{
		Queue: queueName, Prefetch: f.prefetch, Concurrency: f.concurrency, NoAck: f.unconfirmed,
		Retry: messaging.RetryPolicy{Delay: 10 * time.Millisecond},
	}
	template := messaging.Message{Queue: queueName}
	if f.unconfirmed || f.wildcards > 0 || l.copies > 1 {
		cfg.Queue, cfg.Topic = "", "bench/hot/+"
		template = messaging.Message{Topic: topicName}
	}
	for i := range l.copies {
		if cfg.Topic != "" && !f.unconfirmed {
			cfg.Group = strconv.Itoa(i) // durable, like a work queue
		}
		sub, err := subscribe(ctx, conn, cfg, f.handler(handled))
		if err != nil {
			return err
		}
		deleteOnClose(ctx, c, conn, sub)
	}
	if err := subscribeIdle(ctx, conn, f.wildcards); err != nil {
		return err
	}
	if f.headers > 0 {
		template.Headers = map[string]string{}
		for i := range f.headers {
			template.Headers[fmt.Sprint("header-", i)] = fmt.Sprint("a value of some length ", i)
		}
	}
	publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{NoConfirm: f.unconfirmed})
	c.newPublisher = func() publishFunc { return f.publisher(publisher, template, l) }
	return err
}

func acknowledge(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
	return messaging.Ack, nil
}

// subscribeIdle adds wildcard subscriptions that no message matches.
func subscribeIdle(ctx context.Context, conn messaging.Connection, n int) error {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range n {
		group.Go(func() error {
			pattern := fmt.Sprintf([]string{"bench/%d/+", "bench/+/%d", "+/%d/#"}[i%3], i)
			_, err := subscribe(ctx, conn, messaging.SubscriptionConfig{Topic: pattern}, acknowledge)
			return err
		})
	}
	return group.Wait()
}

func (f ferry) handler(handled func(ticket)) messaging.Handler {
	if f.typed {
		return messaging.Handle(func(_ context.Context, r reading, _ *messaging.Delivery) error {
			handled(r.ticket)
			return nil
		})
	}
	return func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		k := ticketIn(d.Body)
		if f.retryEvery > 0 && k.ID%f.retryEvery == 0 && d.Attempt == 1 {
			return messaging.Requeue, nil
		}
		if f.work > 0 {
			time.Sleep(f.work)
		}
		handled(k)
		return messaging.Ack, nil
	}
}

func (f ferry) publisher(p messaging.Publisher, template messaging.Message, l load) publishFunc {
	if f.typed {
		r := newReading(l)
		return oneByOne(func(ctx context.Context, k ticket) error {
			r.ticket = k
			return messaging.Publish(ctx, p, template, r)
		})
	}
	keys := make([]string, f.keys)
	for i := range keys {
		keys[i] = fmt.Sprint("key-", i)
	}
	msgs := make([]messaging.Message, l.batch)
	for i := range msgs {
		msgs[i] = template
		msgs[i].Body = make([]byte, l.size) // Publish keeps none of it, so it is used again
	}
	return func(ctx context.Context, tickets []ticket) error {
		for i, k := range tickets {
			k.write(msgs[i].Body)
			if len(keys) > 0 {
				msgs[i].Key = keys[hash(k.ID)%uint64(len(keys))]
			}
		}
		if len(msgs) == 1 {
			return p.Publish(ctx, msgs[0]) // as callers write it, with the slice that it costs
		}
		return p.Publish(ctx, msgs...)
	}
}

// connectRPC makes each publish a call to an echo server on a transient queue.
func (f ferry) connectRPC(ctx context.Context, c *client, url string, l load, handled func(ticket)) error {
	server, err := f.open(ctx, c, url)
	if err != nil {
		return err
	}
	_, err = subscribe(ctx, server, messaging.SubscriptionConfig{
		Queue: queueName, Prefetch: f.prefetch, NoAck: f.unconfirmed,
		Topology: messaging.Topology{Queues: []messaging.Queue{{Name: queueName, Transient: true}}},
	}, func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		return messaging.Ack, d.Reply(ctx, messaging.Message{Body: d.Body})
	})
	if err != nil {
		return err
	}
	caller, err := f.open(ctx, c, url)
	if err != nil {
		return err
	}
	rpc, err := caller.RPC(ctx, messaging.RPCConfig{})
	c.newPublisher = func() publishFunc {
		body := make([]byte, l.size)
		return oneByOne(func(ctx context.Context, k ticket) error {
			reply, err := rpc.Call(ctx, messaging.Message{Queue: queueName, Body: k.write(body), Transient: true})
			if err == nil {
				handled(ticketIn(reply.Body))
			}
			return err
		})
	}
	return err
}
