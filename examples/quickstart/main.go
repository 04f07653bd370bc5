// Quickstart tours Ferry: a wildcard subscription, a work queue with a retry
// and a dead letter, and an RPC call. It runs in memory, or on the broker that
// FERRY_URL names, where it leaves nothing behind.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all"
)

func main() {
	if err := run(context.Background(), cmp.Or(os.Getenv("FERRY_URL"), "memory://"), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

type tour struct {
	conn      messaging.Connection
	publisher messaging.Publisher
	consumer  messaging.Consumer
	id        string // keeps this run's names apart from any other's
	out       io.Writer
}

func run(ctx context.Context, url string, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	// The failures below are on purpose, so keep them off standard error.
	conn, err := transport.Config{URL: url, OnEvent: func(messaging.Event) {}}.Open(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, conn.Close(ctx)) }()

	t := tour{conn: conn, id: "quickstart-" + rand.Text()[:8], out: out}
	if t.publisher, err = conn.Publisher(ctx, messaging.PublisherConfig{}); err != nil {
		return err
	}
	if t.consumer, err = conn.Consumer(ctx, messaging.ConsumerConfig{}); err != nil {
		return err
	}
	for _, step := range []func(context.Context) error{t.topics, t.workQueue, t.rpc} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (t tour) topics(ctx context.Context) error {
	fmt.Fprintln(t.out, "Topics: subscribed to sensors/+/temperature")
	seen := make(chan string, 8)
	_, err := t.consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: t.id + "/sensors/+/temperature"},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			seen <- fmt.Sprintf("%s = %s", strings.TrimPrefix(d.Topic, t.id+"/"), d.Body)
			return messaging.Ack, nil
		})
	if err != nil {
		return err
	}
	err = t.publisher.Publish(ctx,
		messaging.Message{Topic: t.id + "/sensors/kitchen/temperature", Body: []byte("21.5")},
		messaging.Message{Topic: t.id + "/sensors/kitchen/humidity", Body: []byte("40")}, // does not match
		messaging.Message{Topic: t.id + "/sensors/garden/temperature", Body: []byte("8.0")},
	)
	if err != nil {
		return err
	}
	return t.print(ctx, seen, 2)
}

func (t tour) workQueue(ctx context.Context) (err error) {
	fmt.Fprintln(t.out, "Work queue: each job gets 2 attempts")
	queue := t.id + ".jobs"
	seen := make(chan string, 8)
	sub, err := t.consumer.Subscribe(ctx, messaging.SubscriptionConfig{
		Queue: queue,
		Retry: messaging.RetryPolicy{MaxAttempts: 2, Delay: 200 * time.Millisecond},
	}, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		job := string(d.Body)
		if job == "broken" || job == "flaky" && d.Attempt == 1 {
			seen <- fmt.Sprintf("%s job failed on attempt %d", job, d.Attempt)
			return messaging.Requeue, errors.New("out of paper")
		}
		seen <- fmt.Sprintf("%s job done on attempt %d", job, d.Attempt)
		return messaging.Ack, nil
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.remove(ctx, sub)) }()

	for _, job := range []struct {
		name     string
		attempts int
	}{{"easy", 1}, {"flaky", 2}, {"broken", 2}} {
		if err := t.publisher.Publish(ctx, messaging.Message{Queue: queue, Body: []byte(job.name)}); err != nil {
			return err
		}
		if err := t.print(ctx, seen, job.attempts); err != nil {
			return err
		}
	}
	if err := sub.Close(ctx); err != nil { // waits until the broker has every outcome
		return err
	}
	letters, err := t.conn.Admin().DeadLetters(ctx, queue, 10)
	for _, letter := range letters {
		fmt.Fprintf(t.out, "  dead letter: %s job, after %d attempts: %s\n", letter.Body, letter.Attempts, letter.Reason)
	}
	return err
}

func (t tour) rpc(ctx context.Context) (err error) {
	queue := t.id + ".shout"
	sub, err := t.consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: queue},
		messaging.Serve(func(_ context.Context, text string, _ *messaging.Delivery) (string, error) {
			return strings.ToUpper(text), nil
		}))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.remove(ctx, sub)) }()

	client, err := t.conn.RPC(ctx, messaging.RPCConfig{})
	if err != nil {
		return err
	}
	reply, err := messaging.Call[string](ctx, client, messaging.Message{Queue: queue}, "all aboard")
	if err != nil {
		return err
	}
	fmt.Fprintf(t.out, "RPC: shout(\"all aboard\") = %q\n", reply)
	return nil
}

// remove ends a subscription and deletes its queue, which is durable.
func (t tour) remove(ctx context.Context, sub messaging.Subscription) error {
	return errors.Join(sub.Close(ctx), t.conn.Admin().DeleteQueue(ctx, sub.Queue()))
}

func (t tour) print(ctx context.Context, lines <-chan string, count int) error {
	for range count {
		select {
		case line := <-lines:
			fmt.Fprintln(t.out, " ", line)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
