// Workqueue spreads JSON jobs over a pool of workers. One customer's jobs run
// in order, and a job that can never succeed becomes a dead letter at once.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all"
)

const queue = "example.invoices"

type invoice struct {
	Customer string `json:"customer"`
	Cents    int    `json:"cents"`
}

var invoices = []invoice{{"north", 100}, {"south", 250}, {"north", 200}, {"south", -5}, {"north", 300}}

func main() {
	if err := run(context.Background(), cmp.Or(os.Getenv("FERRY_URL"), "memory://"), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, out io.Writer) error {
	conn, err := transport.Open(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	if err := enqueue(ctx, conn); err != nil {
		return err
	}
	billed, err := work(ctx, conn, len(invoices))
	if err != nil {
		return err
	}
	for _, customer := range slices.Sorted(maps.Keys(billed)) {
		fmt.Fprintln(out, customer, "was billed", billed[customer])
	}

	letters, err := conn.Admin().DeadLetters(ctx, queue, 0)
	for _, letter := range letters {
		fmt.Fprintf(out, "dead letter %s: %s\n", letter.Body, letter.Reason)
	}
	return errors.Join(err, conn.Admin().DeleteQueue(ctx, queue))
}

// enqueue declares the queue, so that jobs can wait there before any worker starts.
func enqueue(ctx context.Context, conn messaging.Connection) error {
	publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{
		Topology: messaging.Topology{Queues: []messaging.Queue{{Name: queue}}},
	})
	if err != nil {
		return err
	}
	for _, inv := range invoices {
		if err := messaging.Publish(ctx, publisher, messaging.Message{Queue: queue, Key: inv.Customer}, inv); err != nil {
			return err
		}
	}
	return publisher.Close(ctx)
}

// work handles count jobs, and returns the amounts billed to each customer.
func work(ctx context.Context, conn messaging.Connection, count int) (map[string][]int, error) {
	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	billed, finished := map[string][]int{}, make(chan struct{})
	_, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: queue, Concurrency: 4},
		messaging.Handle(func(_ context.Context, inv invoice, _ *messaging.Delivery) error {
			mu.Lock()
			defer mu.Unlock()
			if count--; count == 0 {
				close(finished)
			}
			if inv.Cents <= 0 {
				return messaging.Permanent(errors.New("the amount is not positive"))
			}
			billed[inv.Customer] = append(billed[inv.Customer], inv.Cents)
			return nil
		}))
	if err != nil {
		return nil, err
	}
	select {
	case <-finished:
		return billed, consumer.Close(ctx)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
