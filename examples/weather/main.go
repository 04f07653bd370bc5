// Weather runs a station and a dashboard. The dashboard picks readings with a
// wildcard, watches the station come and go, and after a restart gets the
// readings that it missed.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all"
)

const stationName = "example-station"

type reading struct {
	Value float64 `json:"value"`
}

func main() {
	if err := run(context.Background(), cmp.Or(os.Getenv("FERRY_URL"), "memory://"), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, out io.Writer) error {
	first, err := openDashboard(ctx, url, out)
	if err != nil {
		return err
	}
	defer first.conn.Close(ctx)
	if err := first.show(ctx, first.presence); err != nil {
		return err
	}

	conn, err := transport.Open(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	station, err := conn.Publisher(ctx, messaging.PublisherConfig{Name: stationName})
	if err != nil {
		return err
	}
	report := func(topic string, value float64) error {
		return messaging.Publish(ctx, station, messaging.Message{Topic: topic}, reading{value})
	}
	if err := errors.Join(report("weather/harbour/wind", 12), report("weather/harbour/temperature", 17.5)); err != nil {
		return err
	}
	if err := first.show(ctx, first.presence, first.readings); err != nil {
		return err
	}

	if err := first.conn.Close(ctx); err != nil {
		return err
	}
	fmt.Fprintln(out, "the dashboard is away")
	if err := report("weather/hill/temperature", 11); err != nil {
		return err
	}

	second, err := openDashboard(ctx, url, out)
	if err != nil {
		return err
	}
	defer second.conn.Close(ctx)
	if err := second.show(ctx, second.presence, second.readings); err != nil {
		return err
	}
	if err := station.Close(ctx); err != nil {
		return err
	}
	return errors.Join(second.show(ctx, second.presence), second.subscription.Unsubscribe(ctx))
}

type dashboard struct {
	conn               messaging.Connection
	subscription       messaging.Subscription
	presence, readings chan string
	out                io.Writer
}

func openDashboard(ctx context.Context, url string, out io.Writer) (*dashboard, error) {
	conn, err := transport.Open(ctx, url)
	if err != nil {
		return nil, err
	}
	d := &dashboard{conn: conn, presence: make(chan string, 16), readings: make(chan string, 16), out: out}
	if err := d.listen(ctx); err != nil {
		return nil, errors.Join(err, conn.Close(ctx))
	}
	return d, nil
}

func (d *dashboard) listen(ctx context.Context) error {
	// The name is unique, and is how a durable subscription finds its queue again.
	consumer, err := d.conn.Consumer(ctx, messaging.ConsumerConfig{Name: "example-dashboard"})
	if err != nil {
		return err
	}
	d.subscription, err = consumer.Subscribe(ctx,
		messaging.SubscriptionConfig{From: stationName, Topic: "weather/+/temperature", Durable: true},
		messaging.Handle(func(_ context.Context, r reading, m *messaging.Delivery) error {
			d.readings <- fmt.Sprintf("%s is %v", m.Topic, r.Value)
			return nil
		}))
	if err != nil {
		return err
	}
	_, err = d.conn.Watch(ctx, messaging.RoleProducer, stationName, func(online bool) {
		d.presence <- fmt.Sprint("station online: ", online)
	})
	return err
}

// show prints the next line from each source in turn.
func (d *dashboard) show(ctx context.Context, sources ...chan string) error {
	for _, source := range sources {
		select {
		case line := <-source:
			fmt.Fprintln(d.out, line)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
