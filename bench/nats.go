package main

import (
	"context"
	"errors"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

func dialNATS(c *client, url string) (*natsgo.Conn, error) {
	conn, err := natsgo.Connect(url)
	if err == nil {
		c.onClose(func() error {
			conn.Close()
			return nil
		})
	}
	return conn, err
}

func coreNATS(_ context.Context, c *client, url string, l load, handled func(ticket)) error {
	consuming, err := dialNATS(c, url)
	if err != nil {
		return err
	}
	_, err = consuming.Subscribe(queueName, func(m *natsgo.Msg) { handled(ticketIn(m.Data)) })
	if err := errors.Join(err, consuming.Flush()); err != nil {
		return err
	}
	publishing, err := dialNATS(c, url)
	c.newPublisher = func() publishFunc {
		body := make([]byte, l.size)
		return oneByOne(func(_ context.Context, k ticket) error { return publishing.Publish(queueName, k.write(body)) })
	}
	return err
}

func dialJetStream(c *client, url string) (jetstream.JetStream, error) {
	conn, err := dialNATS(c, url)
	if err != nil {
		return nil, err
	}
	return jetstream.New(conn, jetstream.WithPublishAsyncMaxPending(1<<14))
}

// jetStream is a file-backed work-queue stream with explicit acknowledgements.
func jetStream(ctx context.Context, c *client, url string, l load, handled func(ticket)) error {
	consuming, err := dialJetStream(c, url)
	if err != nil {
		return err
	}
	stream, err := consuming.CreateStream(ctx, jetstream.StreamConfig{
		Name: queueName, Subjects: []string{queueName}, Retention: jetstream.WorkQueuePolicy, Storage: jetstream.FileStorage,
	})
	if err != nil {
		return err
	}
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: queueName, AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: -1})
	if err != nil {
		return err
	}
	pulling, err := consumer.Consume(func(m jetstream.Msg) {
		if m.Ack() == nil {
			handled(ticketIn(m.Data()))
		}
	}, jetstream.PullMaxMessages(realmPrefetch))
	if err != nil {
		return err
	}
	c.onClose(func() error {
		pulling.Stop()
		return nil
	})
	publishing, err := dialJetStream(c, url)
	c.newPublisher = func() publishFunc { return jetStreamPublisher(publishing, l) }
	return err
}

func jetStreamPublisher(js jetstream.JetStream, l load) publishFunc {
	bodies, acks := make([]byte, l.batch*l.size), make([]jetstream.PubAckFuture, l.batch)
	return func(_ context.Context, tickets []ticket) (err error) {
		for i, k := range tickets {
			if acks[i], err = js.PublishAsync(queueName, k.write(bodies[i*l.size:][:l.size])); err != nil {
				return err
			}
		}
		for _, ack := range acks {
			select {
			case <-ack.Ok():
			case err := <-ack.Err():
				return err
			}
		}
		return nil
	}
}
