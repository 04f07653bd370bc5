package server

import (
	"cmp"
	"context"
	"errors"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// queueFor reads a request that names a queue, and checks the client's right to it.
func (c *extClient) queueFor(f ext.Frame, need rights, action string) (string, error) {
	var queue ext.Text
	if err := f.Decode(&queue); err != nil {
		return "", err
	}
	return string(queue), cmp.Or(c.permit(need, action), validate.RequiredName("Queue", string(queue)))
}

// selectionFor is queueFor for a request about dead letters.
func (c *extClient) selectionFor(f ext.Frame, need rights, action string) (s ext.Selection, err error) {
	if err := f.Decode(&s); err != nil {
		return s, err
	}
	if listing := f.Type == ext.TypeDeadLetters; listing && len(s.IDs) > 0 || !listing && s.Limit > 0 {
		return s, validate.Errorf("a listing of dead letters takes only a limit, and a replay or discard only IDs")
	}
	return s, cmp.Or(c.permit(need, action), validate.RequiredName("Queue", s.Queue))
}

func (c *extClient) inspect(f ext.Frame) (ext.Body, error) {
	queue, err := c.queueFor(f, allRights, "inspect a queue")
	if err != nil {
		return nil, err
	}
	info, err := c.session.Inspect(queue)
	return new(ext.QueueInfo(info)), err
}

func (c *extClient) remove(f ext.Frame) (ext.Body, error) {
	queue, err := c.queueFor(f, allRights, "remove a queue")
	if err != nil {
		return nil, err
	}
	if err := c.permitRemove(queue); err != nil {
		return nil, err
	}
	return nil, c.session.Remove(queue)
}

func (c *extClient) purge(f ext.Frame) (ext.Body, error) {
	queue, err := c.queueFor(f, mayAdminister, "purge a queue")
	if err != nil {
		return nil, err
	}
	count, err := c.session.Purge(queue)
	return new(ext.Number(count)), err
}

func (c *extClient) deleteQueue(f ext.Frame) (ext.Body, error) {
	queue, err := c.queueFor(f, mayAdminister, "delete a queue")
	if err != nil {
		return nil, err
	}
	return nil, c.session.DeleteQueue(queue)
}

func (c *extClient) deadLetters(f ext.Frame) (ext.Body, error) {
	s, err := c.selectionFor(f, mayConsume, "list dead letters")
	if err != nil {
		return nil, err
	}
	return nil, c.session.ScanDeadLetters(c.conn.Context(), s.Queue, s.Limit, func(page []broker.DeadLetter) error {
		for _, d := range page {
			if c.conn.WaitForRoom() != nil || c.dismissed() {
				return driver.ErrLinkDown
			}
			c.conn.Send(ext.TypeLetter, f.ID, &ext.Letter{Attempts: d.Attempts, At: d.At.UnixNano(), Reason: d.Reason, Record: d.Record})
		}
		return nil
	})
}

func (c *extClient) replay(f ext.Frame) (ext.Body, error) {
	return c.removeDead(f, "replay dead letters", c.session.Replay)
}

func (c *extClient) discard(f ext.Frame) (ext.Body, error) {
	return c.removeDead(f, "discard dead letters", c.session.Discard)
}

func (c *extClient) removeDead(f ext.Frame, action string, remove func(context.Context, string, ...string) (int, error)) (ext.Body, error) {
	s, err := c.selectionFor(f, mayAdminister, action)
	if err != nil {
		return nil, err
	}
	count, err := remove(c.conn.Context(), s.Queue, s.IDs...)
	if err == nil || count == 0 || errors.Is(err, driver.ErrLinkDown) {
		return &ext.Tally{Count: count}, err
	}
	return &ext.Tally{Count: count, Err: *ext.NewError(err)}, nil // what it did must reach the disk
}
