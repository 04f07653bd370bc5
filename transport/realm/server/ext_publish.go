package server

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// publish routes a frame's records before it returns. The answer follows once
// they are on disk, and the reader does not wait for that.
func (c *extClient) publish(f ext.Frame) error {
	var (
		refused ext.Refusals
		allowed record.Route // of the last record that passed, which the next often shares
	)
	records := c.records[:0]
	mandatory, err := f.Records(func(raw []byte) {
		if r, err := c.acceptRecord(raw, &allowed); err != nil {
			refused = append(refused, ext.Refusal{Index: len(records) + len(refused), Err: *ext.NewError(err)})
		} else {
			records = append(records, r)
		}
	})
	if err != nil {
		return err
	}
	if err := c.owe(int64(1 + len(records) + len(refused))); err != nil {
		return err
	}
	c.session.Publish(c.conn.Context(), broker.Batch{Records: records, Mandatory: mandatory}, c.confirmation(f.ID, len(records), refused))
	clear(records)
	c.records = records

	if c.untaken += f.Size; c.untaken >= extWindow/4 {
		c.conn.Send(ext.TypeTaken, 0, new(ext.Number(c.untaken)))
		c.untaken = 0
	}
	return nil
}

// acceptRecord checks all that the broker trusts its caller to.
func (c *extClient) acceptRecord(raw []byte, allowed *record.Route) (record.Record, error) {
	r, err := record.Parse(raw)
	if err != nil {
		c.server.refused(reasonMalformed)
		return "", err
	}
	if to := r.Route(); to != *allowed {
		if err := c.checkRoute(to); err != nil {
			return "", err
		}
		*allowed = to
	}
	size := len(r.Body())
	if limit := c.server.limits.MaxMessageSize; size > limit {
		c.server.refused(reasonSize)
		return "", ext.TooLarge(size, limit)
	}
	// The server keeps details of its own in reserved headers.
	if head := r[:len(r)-size]; strings.Contains(string(head), driver.HeaderPrefix) {
		head.Edit(func(m *driver.Outbound) { err = validate.Message(&m.Message) })
	}
	return r, err
}

func (c *extClient) checkRoute(to record.Route) error {
	switch {
	case to.Form == record.ToExchange || to.RoutingKey != "":
		return fmt.Errorf("%w: a realm has no exchanges; use a Topic or a Queue", messaging.ErrUnsupported)
	case to.Form == record.ToTopic:
		return cmp.Or(c.permitPublish(""), validate.Topic(to.Address), validate.Name("From", to.From))
	}
	return cmp.Or(c.permitPublish(to.Address), validate.Name("Queue", to.Address), validate.Name("From", to.From))
}

// confirmation returns what answers a Publish, of whose records the broker got
// all but those refused already.
func (c *extClient) confirmation(id uint64, passed int, refused ext.Refusals) func(error) {
	return func(err error) {
		defer c.unanswered.Release(int64(1 + passed + len(refused)))
		all := withBrokerRefusals(refused, passed, err)
		c.grant.realm.produced.Add(uint64(passed + len(refused) - len(all)))
		switch {
		case id == 0:
			if i := slices.IndexFunc(all, func(r ext.Refusal) bool { return !errors.Is(&r.Err, messaging.ErrNoRoute) }); i >= 0 && c.live() == nil {
				c.Warn(fmt.Errorf("a message that was sent without confirmation may be lost: %w", &all[i].Err))
			}
		case errors.Is(err, driver.ErrLinkDown): // the link's end will tell the client
		case len(all) > 0:
			c.conn.Send(ext.TypeRefused, id, new(all))
		default:
			c.conn.Send(ext.TypeResult, id, nil)
		}
	}
}

// withBrokerRefusals merges the broker's error for the records that it got with
// the refusals of those that it did not, by position in the frame.
func withBrokerRefusals(refused ext.Refusals, passed int, err error) (all ext.Refusals) {
	if err == nil {
		return refused
	}
	errs := slices.Repeat([]error{err}, passed)
	if batch, ok := errors.AsType[*messaging.BatchError](err); ok {
		errs = batch.Errs
	}
	for i := range passed + len(refused) {
		if len(refused) > 0 && refused[0].Index == i {
			all, refused = append(all, refused[0]), refused[1:]
			continue
		}
		if errs[0] != nil {
			all = append(all, ext.Refusal{Index: i, Err: *ext.NewError(errs[0])})
		}
		errs = errs[1:]
	}
	return all
}
