package client

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A pulled is a message from Admin.Get. It is the Delivery's Responder.
type pulled struct {
	link    *link
	settler driver.Settler
	queue   string
	tag     uint64
	attempt int
	id      string
	request *request
	settled atomic.Bool
}

func (a admin) Get(ctx context.Context, queue string) (d *messaging.Delivery, err error) {
	err = a.do(ctx, "get", queue, func(ctx context.Context, l *link, broker driver.Admin) error {
		for {
			in := new(driver.Inbound)
			settler, err := broker.Get(ctx, queue, in)
			if err != nil {
				return err
			}
			if !in.Expires.IsZero() && !time.Now().Before(in.Expires) {
				settler.Settle(driver.Settlement{Tag: in.Tag, Outcome: driver.Ack})
				if err := settler.Close(ctx); err != nil {
					return err
				}
				continue
			}
			p := &pulled{link: l, settler: settler, queue: queue, tag: in.Tag, attempt: in.Attempt, id: in.ID, request: newRequest(a.conn, in)}
			a.conn.dependents.add(p)
			d = &in.Delivery
			d.Responder = p
			return nil
		}
	})
	return d, err
}

// Reply implements messaging.Responder.
func (p *pulled) Reply(ctx context.Context, m messaging.Message) error {
	return p.request.reply(ctx, m)
}

// Settle implements messaging.Responder. It waits until the broker has the
// settlement.
func (p *pulled) Settle(status messaging.ConsumerStatus, cause error) error {
	conn := p.link.conn
	return failure("settle", p.id, conn.calls.run(context.Background(), func(ctx context.Context) error {
		if err := checkSettlement(status); err != nil {
			return err
		}
		if p.link.lost() {
			_ = p.close(ctx) // the broker has taken the message back
		}
		if p.settled.Swap(true) {
			return errSettled
		}
		defer conn.dependents.remove(p)
		if p.request.isCall() {
			p.request.conclude(ctx, status, cause)
			status, cause = messaging.Ack, nil
		}
		s := decide(&defaultRetry, p.tag, p.attempt, status, cause)
		p.settler.Settle(s)
		err := p.settler.Close(ctx)
		if err != nil && p.link.lost() {
			return because(errSettled, err)
		}
		if err == nil && s.Outcome == driver.Dead {
			conn.events.report(deadLetterEvent(p.queue, p.id, s, cause))
		}
		return err
	}))
}

// close hands the message back, unless it is settled.
func (p *pulled) close(ctx context.Context) error {
	if p.settled.Swap(true) {
		return nil
	}
	defer p.link.conn.dependents.remove(p)
	_ = p.settler.Close(ctx) // closing the link hands it back too
	return nil
}
