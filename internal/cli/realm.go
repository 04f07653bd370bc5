package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/url"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/manage"
)

const secretSources = "FERRY_SECRET, --secret-file or the URL, as realm://SECRET@HOST"

var grantableRoles = []string{"producer", "consumer", "both", "manager"}

// A manager is one run of a realm command.
type manager struct {
	*app
	realm, secretFile string
}

func (a *app) realmCommand() *cobra.Command {
	m := &manager{app: a}
	cmd := group("realm", "Administer who may use a realm server",
		group("token", "Issue, list or revoke tokens", m.issueCommand(), m.tokensCommand(), m.revokeCommand()),
		m.requestsCommand(), m.approveCommand(), m.rejectCommand(), m.askCommand())
	cmd.Long = cmd.Short + `.

Every command but "ask" is signed with an admin token or the realm's manager
key, from ` + secretSources + `.
The realm is --realm, or the URL's path.`
	cmd.Example = `  ferry realm token issue --realm acme --client-id billing --role consumer
  ferry realm requests
  ferry realm approve authreq-Q7X2`
	a.broker.register(cmd)
	cmd.PersistentFlags().StringVar(&m.realm, "realm", "", "the realm's `NAME`, if the URL has none")
	cmd.PersistentFlags().StringVar(&m.secretFile, "secret-file", "", "read the admin token or manager key from this `FILE`")
	completeFiles(cmd, "secret-file")
	return cmd
}

func (m *manager) client() (*manage.Client, error) {
	config, err := m.transportConfig()
	if err != nil {
		return nil, err
	}
	if scheme := schemeOf(config.URL); scheme != "realm" && scheme != "realms" {
		return nil, usagef("this is for a realm server, so the URL must begin with realm:// or realms://; RabbitMQ's users are managed with rabbitmqctl")
	}
	if m.realm != "" {
		base, query, _ := strings.Cut(strings.TrimSpace(config.URL), "?")
		if base = strings.TrimRight(base, "/"); strings.Count(base, "/") > len("//") {
			return nil, usagef("the URL names a realm, and so does --realm; leave one out")
		}
		config.URL = base + "/" + url.PathEscape(m.realm) + "?" + query
	}
	secret := m.Getenv("FERRY_SECRET")
	if m.secretFile != "" {
		saved, err := os.ReadFile(m.secretFile)
		if err != nil {
			return nil, usagef("--secret-file: %w", err)
		}
		if secret, err = savedSecret(saved); err != nil {
			return nil, usagef("--secret-file: %w", err)
		}
	}
	return manage.New(manage.Config{URL: config.URL, Secret: secret, TLS: config.TLS})
}

// savedSecret returns the one word in a file, however it was saved.
func savedSecret(saved []byte) (string, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), saved)
	secret := strings.TrimSpace(string(text))
	if err != nil || secret == "" || strings.Contains(secret, "\n") {
		return "", errors.New("it must hold the secret alone, on one line")
	}
	return secret, nil
}

// runs makes a cobra RunE of one exchange with the server.
func (m *manager) runs(work func(ctx context.Context, c *manage.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		c, err := m.client()
		if err != nil {
			return err
		}
		ctx, cancel := m.bounded(cmd.Context())
		defer cancel()
		err = work(ctx, c, args)
		network, isNetwork := errors.AsType[*net.OpError](err)
		if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted || isNetwork && network.Op == "dial" {
			return m.explainConnect(err)
		}
		if errors.Is(err, messaging.ErrUnauthorized) && cmd.Name() != "ask" {
			return explain(err, "the admin token or manager key comes from "+secretSources)
		}
		return err
	}
}

func registerHolder(cmd *cobra.Command, h *manage.Holder) {
	cmd.Flags().StringVar(&h.ClientID, "client-id", "", "the holder's `ID`, by which the token can be revoked")
	cmd.Flags().StringVar(&h.ClientName, "client-name", "", "the holder's `NAME`")
	cmd.Flags().StringVar(&h.Role, "role", "both", "the `ROLE`: "+strings.Join(grantableRoles, ", "))
	completeWords(cmd, "role", grantableRoles...)
}

// printToken leaves the token alone on standard output, for a script to take.
func (m *manager) printToken(token, realm, role string) error {
	return m.result(object{{"token", token}, {"realm", realm}, {"role", role}}, "%s", token)
}

func (m *manager) issueCommand() *cobra.Command {
	var holder manage.Holder
	cmd := &cobra.Command{
		Use: "issue", SuggestFor: []string{"create", "add", "new"},
		Short:   "Make a token and print it",
		Example: "  token=$(ferry realm token issue --realm acme --client-id billing --role consumer)",
		Args:    noArguments,
		RunE: m.runs(func(ctx context.Context, c *manage.Client, _ []string) error {
			token, err := c.Issue(ctx, holder)
			if errors.Is(err, messaging.ErrInvalid) && m.realm == "" && c.Realm() == "default" {
				return explain(err, `the realm is "default" unless --realm names another`)
			} else if err != nil {
				return err
			}
			m.notef("issued a token for role %s in realm %q; it cannot be shown again", holder.Role, c.Realm())
			return m.printToken(token, c.Realm(), holder.Role)
		}),
	}
	registerHolder(cmd, &holder)
	return cmd
}

func (m *manager) tokensCommand() *cobra.Command {
	return &cobra.Command{
		Use: "list", Aliases: []string{"ls"},
		Short:   "List tokens by their hashes",
		Example: "  ferry realm token list --realm acme",
		Args:    noArguments,
		RunE: m.runs(func(ctx context.Context, c *manage.Client, _ []string) error {
			tokens, err := c.Tokens(ctx)
			if err != nil {
				return err
			}
			if len(tokens) == 0 {
				m.notef("there are no tokens")
			}
			var rows []object
			for _, t := range tokens {
				rows = append(rows, object{{"realm", t.Realm}, {"role", t.Role}, {"client_id", t.ClientID}, {"client_name", t.ClientName}, {"hash", t.Hash}})
			}
			return m.table(rows)
		}),
	}
}

func (m *manager) revokeCommand() *cobra.Command {
	var r manage.Revocation
	var fromStdin bool
	cmd := &cobra.Command{
		Use:   "revoke (--client-id ID | --hash HASH | --stdin)",
		Short: "Refuse a token from now on, and close its connections",
		Example: `  ferry realm token revoke --realm acme --client-id billing
  ferry realm token revoke --stdin < leaked-token.txt`,
		Args: noArguments,
	}
	revoke := m.runs(func(ctx context.Context, c *manage.Client, _ []string) error {
		if err := c.Revoke(ctx, r); errors.Is(err, messaging.ErrNotFound) {
			return explain(err, `"ferry realm token list" shows the tokens that there are`)
		} else if err != nil {
			return err
		}
		return m.result(object{{"revoked", true}}, "revoked")
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !fromStdin && r.ClientID == "" && r.Hash == "" {
			return usagef("say which token, with --client-id, --hash or --stdin")
		}
		if fromStdin {
			saved, err := m.readAll(cmd.Context(), "-", "the token")
			if err != nil {
				return err
			}
			if r.Token, err = savedSecret(saved); err != nil {
				return usagef("standard input: %w", err)
			}
		}
		return revoke(cmd, args)
	}
	cmd.Flags().StringVar(&r.ClientID, "client-id", "", "every token of the client with this `ID` in the realm")
	cmd.Flags().StringVar(&r.Hash, "hash", "", "the token with this `HASH`, as \"token list\" shows it")
	cmd.Flags().BoolVar(&fromStdin, "stdin", false, "the token, or JWT, that is on standard input")
	cmd.Flags().BoolVar(&r.AllowAdmin, "allow-admin", false, "revoke it even if it is an admin token")
	return cmd
}

func (m *manager) requestsCommand() *cobra.Command {
	return &cobra.Command{
		Use: "requests", Aliases: []string{"pending"},
		Short:   "List the requests for access that await a decision",
		Example: "  ferry realm requests --realm acme",
		Args:    noArguments,
		RunE: m.runs(func(ctx context.Context, c *manage.Client, _ []string) error {
			requests, err := c.Pending(ctx)
			if err != nil {
				return err
			}
			if len(requests) == 0 {
				m.notef("no request is pending")
			}
			var rows []object
			for _, r := range requests {
				rows = append(rows, requestFields(r))
			}
			return m.table(rows)
		}),
	}
}

func requestFields(r manage.Request) object {
	challenge := string(r.Challenge)
	if challenge == "null" {
		challenge = ""
	}
	return object{
		{"id", r.ID}, {"status", r.Status}, {"realm", r.Realm}, {"role", r.Role},
		{"client_id", r.ClientID}, {"client_name", r.ClientName}, {"asked", r.CreatedAt}, {"challenge", challenge},
	}
}

// decides makes cmd take one request's ID and decide it.
func (m *manager) decides(cmd *cobra.Command, decide func(c *manage.Client, ctx context.Context, id, detail string) (manage.Request, error), detail *string) *cobra.Command {
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) != 1 {
			return errors.New(`give one request's ID, as "ferry realm requests" shows it`)
		}
		return nil
	}
	cmd.RunE = m.runs(func(ctx context.Context, c *manage.Client, args []string) error {
		r, err := decide(c, ctx, args[0], *detail)
		if errors.Is(err, messaging.ErrNotFound) {
			return explain(err, `"ferry realm requests" shows those that are pending`)
		} else if err != nil {
			return err
		}
		return m.result(requestFields(r), "%s %q for role %s in realm %q", r.Status, r.ClientID, r.Role, r.Realm)
	})
	return cmd
}

func (m *manager) approveCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "approve ID", Short: "Grant a request for access", Example: "  ferry realm approve authreq-Q7X2 --role producer"}
	role := cmd.Flags().String("role", "", "grant this `ROLE` in place of the one asked for")
	completeWords(cmd, "role", grantableRoles...)
	return m.decides(cmd, (*manage.Client).Approve, role)
}

func (m *manager) rejectCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "reject ID", Short: "Turn down a request for access", Example: "  ferry realm reject authreq-Q7X2 --reason 'unknown device'"}
	return m.decides(cmd, (*manage.Client).Reject, cmd.Flags().String("reason", "", "tell the asker this `TEXT`"))
}

func (m *manager) askCommand() *cobra.Command {
	var holder manage.Holder
	cmd := &cobra.Command{
		Use:     "ask --client-id ID",
		Short:   "Ask for access, and print the token once it is approved",
		Example: "  token=$(ferry realm ask --realm acme --client-id sensor-7 --role producer)",
		Args:    noArguments,
	}
	cmd.RunE = m.runs(func(ctx context.Context, c *manage.Client, _ []string) error {
		if holder.ClientID == "" {
			return usagef("say who is asking, with --client-id")
		}
		ticket, err := c.Ask(ctx, holder, nil)
		if err != nil {
			return err
		}
		defer ticket.Close()
		m.notef("waiting for a manager to run: ferry realm approve %s", ticket.ID)
		if m.broker.timeout == 0 { // a person has to decide
			ctx = cmd.Context()
		}
		role, err := ticket.Wait(ctx)
		if err != nil {
			return err
		}
		return m.printToken(ticket.Token, c.Realm(), role)
	})
	registerHolder(cmd, &holder)
	return cmd
}
