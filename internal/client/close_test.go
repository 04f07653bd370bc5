package client_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

func TestCloseWaitsAsLongAsItsContextSays(t *testing.T) {
	for name, c := range map[string]struct {
		deadline, took time.Duration
		want           error
	}{
		"a long deadline": {deadline: time.Hour, took: 10 * time.Minute},
		"a short one":     {deadline: time.Second, took: time.Second, want: context.DeadlineExceeded},
		"none":            {took: 30 * time.Second, want: context.DeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newScript(t)
				s.subscribe(messaging.SubscriptionConfig{Queue: "q"}, func(ctx context.Context, _ *messaging.Delivery) (messaging.ConsumerStatus, error) {
					select {
					case <-time.After(10 * time.Minute):
					case <-ctx.Done():
					}
					return messaging.Ack, ctx.Err()
				})
				check(s.publish(messaging.PublisherConfig{}, messaging.Message{Queue: "q"}))
				synctest.Wait()

				ctx, start := context.Background(), time.Now()
				if c.deadline > 0 {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, c.deadline)
					defer cancel()
				}
				if err := s.Close(ctx); !errors.Is(err, c.want) || time.Since(start) != c.took {
					t.Errorf("got %v after %v, want %v after %v", err, time.Since(start), c.want, c.took)
				}
			})
		})
	}
}

func TestAHandlerCanCloseWhatWaitsForIt(t *testing.T) {
	type closers struct {
		conn     messaging.Connection
		consumer messaging.Consumer
		sub      messaging.Subscription
	}
	for name, closeIt := range map[string]func(context.Context, closers) error{
		"subscription": func(ctx context.Context, c closers) error { return c.sub.Close(ctx) },
		"unsubscribe":  func(ctx context.Context, c closers) error { return c.sub.Unsubscribe(ctx) },
		"clear":        func(ctx context.Context, c closers) error { return c.consumer.ClearSubscriptions(ctx) },
		"consumer":     func(ctx context.Context, c closers) error { return c.consumer.Close(ctx) },
		"connection":   func(ctx context.Context, c closers) error { return c.conn.Close(ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newScript(t)
				c := closers{conn: s.Connection, consumer: must(s.Consumer(t.Context(), messaging.ConsumerConfig{ID: "id"}))}
				c.sub = must(c.consumer.Subscribe(t.Context(), messaging.SubscriptionConfig{Topic: "t", Durable: true},
					func(ctx context.Context, _ *messaging.Delivery) (messaging.ConsumerStatus, error) {
						return messaging.Ack, closeIt(ctx, c)
					}))
				start := time.Now()
				check(s.publish(messaging.PublisherConfig{}, messaging.Message{Topic: "t"}, messaging.Message{Topic: "t"}))
				<-c.sub.Done()
				if stats := c.sub.Stats(); stats.Delivered != 1 || stats.Acked != 1 || time.Since(start) != 0 {
					t.Errorf("got %+v after %v, want the first message alone, acknowledged at once", stats, time.Since(start))
				}
			})
		})
	}
}

func TestAHandlerThatExitsItsGoroutineCostsNoWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(t)
		handled := make(chan int)
		s.subscribe(messaging.SubscriptionConfig{Queue: "q"}, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			if d.Attempt == 1 {
				runtime.Goexit()
			}
			handled <- d.Attempt
			return messaging.Ack, nil
		})
		check(s.publish(messaging.PublisherConfig{}, messaging.Message{Queue: "q"}))
		if attempt := <-handled; attempt != 2 {
			t.Errorf("handled on attempt %d", attempt)
		}
	})
}

func TestErrClosedDuringCloseUsesUpNoAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(t)
		var sub messaging.Subscription
		sub = s.subscribe(messaging.SubscriptionConfig{Queue: "q"}, func(ctx context.Context, _ *messaging.Delivery) (messaging.ConsumerStatus, error) {
			check(sub.Close(ctx))
			return messaging.Requeue, messaging.ErrClosed
		})
		check(s.publish(messaging.PublisherConfig{}, messaging.Message{Queue: "q"}))
		<-sub.Done()
		if d := must(s.Admin().Get(t.Context(), "q")); d.Attempt != 1 {
			t.Errorf("it came back as attempt %d", d.Attempt)
		}
	})
}
